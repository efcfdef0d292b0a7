"""What segmenters and world models share: they run stage by stage, in the time that policies leave."""
