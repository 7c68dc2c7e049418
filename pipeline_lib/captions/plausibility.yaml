# The question is TAI++'s. The examples share no sentence with benchmarks/plausibility_*.csv.
system: You check photo captions. Answer Likely if the scene could be photographed, and Unlikely if it could not.
question: "Will the scene described in this text appear in reality? Scene: {}"
examples:
  - [A goat stands next to a ladder in a muddy yard., Likely]
  - [A goat repairs a watch with a tiny screwdriver., Unlikely]
  - [A kettle chases two squirrels across the lawn., Unlikely]
  - [A violin and a basket lie on the back seat of a van., Likely]
  - [A tractor is parked inside a small jam jar., Unlikely]
  - [A boy in a raincoat jumps over a puddle., Likely]
answers: [Likely, Unlikely]
max_tokens: 8
