"""Pictures and a page, for one run or for a comparison."""
