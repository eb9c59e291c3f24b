hold()
