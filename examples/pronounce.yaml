# A small T5 from scratch, which writes how an English word is said. Run data/public.py first.
name: pronounce
data:
  source: data/public/words.csv
  text: word
  label: sounds        # a letter for each sound
  length: 40
  target_length: 32
  test_share: 0.02
  validation_share: 0.005
model:
  name: t5
  options: {width: 96}
train:
  steps: 2500
  batch_size: 16
  learning_rate: 4e-3
checkpoint:
  every_steps: 500
predict:
  max_new_tokens: 16
