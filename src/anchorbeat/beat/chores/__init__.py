"""What a leader does beside its loop: writing history, finding lost runs and tidying up."""
