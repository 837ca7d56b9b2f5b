"""Who is in the fleet, and the messages to and from each device."""
