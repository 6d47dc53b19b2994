"""Schedules in plain words: from text to tokens, to clauses, to an interval or a calendar rule."""
