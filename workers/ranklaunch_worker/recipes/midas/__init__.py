"""MiDaS: relative depth from one photo, with a ResNeXt-101 encoder."""
