from gradkit.recurrence import scan
