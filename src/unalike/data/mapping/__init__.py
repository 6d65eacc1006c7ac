"""Files that are not alike, brought into one form: rename, scale and recode."""
