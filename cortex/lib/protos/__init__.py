"""The protobuf definitions that the server speaks, and their message classes."""
