"""What people ask about runs, as plain records that commands and pages both show."""
