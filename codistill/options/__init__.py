"""What every part declares its options with, and the layers in which they are chosen."""
