"""Personal data, replaced by placeholders. Read `redactor` first: the other files each find one kind, as `spans`."""
