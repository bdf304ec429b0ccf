"""From a budget to a run's settings, by arithmetic. `plan` stops there, and `auto` adds what its studies find.

`budget` turns hours into FLOPs, and `brief` holds what the user has fixed. From those, `design` picks a size, a length
and a layout, and `choices` gives the reasons. `first_answer` joins them for `widthwise plan`.
"""
