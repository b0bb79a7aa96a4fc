"""Predicting the ratings that users have not given, with each user's factors at their site."""
