"""What all sides share: spaces, segments, the wire format, seeds, networks and the interfaces."""
