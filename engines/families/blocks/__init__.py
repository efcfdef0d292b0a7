"""The layers and blocks that several families share."""
