"""Works out the whole batch's named values, such as an accuracy, from passes over its parts."""
