"""Our schedules beside baselines and other tools' files, all in one verifier and one simulator."""
