"""An external meter's log, in whatever form its software or a spreadsheet left it."""
