# Recommends films, and tells the rating that each would get. Run data/public.py first.
name: movies
data:
  source: data/public/ratings.csv   # userId, movieId, rating, year
model:
  name: dlrm
train:
  steps: 2000
  batch_size: 512
  learning_rate: 3e-3
predict:
  source: data/public/users.csv     # ten new films for each
