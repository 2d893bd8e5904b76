"""Labelled data: classes, numbers, tags and entities, and which rows are held out."""
