# Images in the scikit-image wheel. A box is left, top, right, bottom, as fractions of the image size.
classes: [person, cat, cup, motorcycle, rocket, coin, flag, camera]
backgrounds: [brick.png, grass.png, gravel.png, hubble_deep_field.jpg]
objects:
  - {file: astronaut.png, box: [0.21, 0.0, 0.66, 0.55], shows: [person]}
  - {file: astronaut.png, box: [0.0, 0.0, 0.19, 0.40], shows: [flag]}
  - {file: camera.png, box: [0.05, 0.08, 0.75, 0.75], shows: [person, camera]}
  - {file: chelsea.png, box: [0.02, 0.0, 0.85, 1.0], shows: [cat]}
  - {file: coffee.png, box: [0.10, 0.02, 0.82, 0.98], shows: [cup]}
  - {file: motorcycle_left.png, box: [0.12, 0.12, 0.96, 0.94], shows: [motorcycle]}
  - {file: rocket.jpg, box: [0.35, 0.25, 0.66, 1.0], shows: [rocket]}
  - {file: coins.png, box: [0.32, 0.30, 0.79, 0.73], shows: [coin]}
# Distractors, pasted in the same way, so that the presence of a patch does not imply a class.
clutter:
  - {file: camera.png, box: [0.68, 0.15, 1.0, 0.55]}
  - {file: coffee.png, box: [0.80, 0.35, 1.0, 0.85]}
  - {file: motorcycle_left.png, box: [0.72, 0.0, 1.0, 0.22]}
  - {file: rocket.jpg, box: [0.0, 0.15, 0.25, 0.75]}
  - {file: text.png, box: [0.2, 0.0, 0.7, 1.0]}
  - {file: clock_motion.png, box: [0.25, 0.2, 0.8, 0.8]}
