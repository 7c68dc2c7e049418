# Further class lists for the sets' images, so that the calibration is fitted on many kinds of list.
#   of:      the set whose images it uses
#   classes: each class name, with the set's labels that imply it (by default its own name); & requires both
#   photos:  all, those with any of the classes, or those with exactly one; `without` excludes labels
#   weight:  in the fit, where a whole set has about 1

other words:
  of: coco
  weight: 0.3
  classes:
    {bike: bicycle, automobile: car, motorbike: motorcycle, plane: airplane, lorry: truck, sofa: couch, television: tv,
     smartphone: cell phone, fridge: refrigerator, purse: handbag, doughnut: donut, mug: cup, people: person,
     houseplant: potted plant, rucksack: backpack, cattle: cow, table: dining table, stoplight: traffic light,
     necktie: tie, washbasin: sink, stuffed animal: teddy bear, stove: oven, boats: boat, dogs: dog, ball: sports ball}
broad:
  of: coco
  weight: 0.3
  classes:
    animal: bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe
    pet: cat, dog
    livestock: horse, sheep, cow
    wildlife: elephant, bear, zebra, giraffe, bird
    vehicle: bicycle, car, motorcycle, airplane, bus, train, truck, boat
    food: banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake
    fruit: banana, apple, orange
    vegetable: broccoli, carrot
    dessert: donut, cake
    furniture: chair, couch, bed, dining table, bench
    appliance: microwave, oven, toaster, refrigerator
    electronics: tv, laptop, mouse, remote, keyboard, cell phone
    cutlery: fork, knife, spoon
    bag: backpack, handbag, suitcase
    sports equipment: frisbee, skis, snowboard, sports ball, baseball bat, baseball glove, skateboard, surfboard, tennis racket
broad and unlisted:  # none of these words is a reference concept
  of: coco
  weight: 0.15
  classes:
    two-wheeler: bicycle, motorcycle
    safari animal: elephant, zebra, giraffe
    computer hardware: laptop, mouse, keyboard
    drinkware: cup, wine glass
    board sport: skateboard, surfboard, snowboard
    sweets: donut, cake
    fresh produce: banana, apple, orange, broccoli, carrot
    road traffic: car, bus, truck, motorcycle
    plumbing: toilet, sink
    baseball gear: baseball bat, baseball glove
actions:
  of: coco
  weight: 0.2
  classes: &actions
    playing tennis: tennis racket
    playing baseball: baseball bat, baseball glove
    skiing: skis
    snowboarding: snowboard
    surfing: surfboard
    skateboarding: skateboard
    playing frisbee: frisbee
    flying a kite: kite
one action: {of: coco, weight: 0.2, photos: one, classes: *actions}
places:
  of: coco
  weight: 0.3
  photos: one
  classes:
    bathroom: toilet
    kitchen: oven, refrigerator, microwave
    bedroom: bed
    living room: couch
    city street: traffic light, fire hydrant, parking meter
phrases:
  of: coco
  weight: 0.3
  classes:
    a person riding a horse: person & horse
    someone on a motorbike: person & motorcycle
    people under umbrellas: person & umbrella
    a man wearing a tie: person & tie
    cat on the furniture: cat & bed, cat & couch, cat & chair
    desk with a computer: keyboard, laptop & mouse
    someone using a phone: person & cell phone
    flowers in a vase: vase
    bathroom interior: toilet, sink & toothbrush
    giraffes or zebras grazing: giraffe, zebra
    train at a station or on its tracks: train
dishes: {of: coco, weight: 0.2, photos: any, classes: [pizza, sandwich, hot dog, donut, cake]}
vehicles: {of: coco, weight: 0.1, photos: any, classes: [bicycle, car, motorcycle, airplane, bus, train, truck, boat]}
a few things: {of: coco, weight: 0.3, classes: [person, dog, bicycle, pizza, bottle, chair, clock]}
cats:
  of: pets
  weight: 0.2
  classes: [abyssinian cat, bengal cat, birman cat, bombay cat, british shorthair cat, egyptian mau cat, maine coon cat,
            persian cat, ragdoll cat, russian blue cat, siamese cat, sphynx cat]
a few breeds: {of: pets, weight: 0.2, classes: [beagle, birman cat, chihuahua, havanese, pug, samoyed]}
one scene: {of: scenes, weight: 0.2, photos: one, classes: [desert, mountains, sea, sunset, trees]}
one land use:
  of: aerial
  weight: 0.3
  photos: one
  classes: [airplane, chaparral, tennis court, dock, mobile home, sea, storage tanks]

# Lists whose classes are in none of the images.
no breeds:
  of: coco
  weight: 0.1
  without: [cat, dog]
  classes: {beagle: "", bengal cat: "", boxer: "", newfoundland: "", persian cat: "", pomeranian: "", pug: ""}
no weather: {of: pets, weight: 0.1, classes: {cloudy: "", rain: "", sunrise: "", fog: ""}}
no things: &nothing
  of: scenes
  weight: 0.5
  classes:
    {aeroplane: "", bicycle: "", bottle: "", bus: "", cat: "", chair: "", cow: "", dog: "", potted plant: "", sheep: "",
     sofa: "", train: "", umbrella: "", kite: "", broccoli: "", vase: "", surfboard: "", frisbee: ""}
nothing in the sky: {<<: *nothing, of: weather, weight: 0.1, classes: {aeroplane: "", potted plant: "", kite: "", sheep: ""}}
no actions:
  {of: scenes, weight: 0.15, classes: {surfing: "", skiing: "", flying a kite: "", swimming: "", hiking: "", picnic: ""}}

# For measuring only: the same 16 objects, alone and beside related scenes, activities, parts and narrower names.
objects alone:
  of: coco
  weight: 0
  classes: &objects
    {horse: horse, train: train, airplane: airplane, boat: boat, bed: bed, pizza: pizza, dog: dog, bus: bus,
     surfboard: surfboard, tennis racket: tennis racket, zebra: zebra, cat: cat, laptop: laptop, clock: clock,
     motorcycle: motorcycle, cow: cow}
objects with related classes:
  of: coco
  weight: 0
  classes:
    {<<: *objects, horse riding: "", railway station: "", airport: "", harbor: "", bedroom: "", italian food: "", puppy: "",
     double decker: "", surfing: "", tennis match: "", safari: "", whiskers: "", working from home: "", clock tower: "",
     chrome: "", dairy farm: "", stripes: "", locomotive: "", wings: "", red bus: "", wildlife: "", kitten: "",
     dirt bike: "", equestrian: ""}
