"""What every pass is written against: its base class, its report and its target."""
