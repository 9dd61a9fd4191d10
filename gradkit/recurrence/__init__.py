from gradkit.recurrence._scan import scan
