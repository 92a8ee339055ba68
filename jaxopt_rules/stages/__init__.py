"""The stages that go round a rule."""
