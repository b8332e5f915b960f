"""Entry points of the flows: the command line, schedules, triggers and work pools."""
