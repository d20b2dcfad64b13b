"""`SessionStore`, made of one part for each feature, and the stores that users open."""
