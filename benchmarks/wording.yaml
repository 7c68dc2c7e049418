# VOC's classes, in its order, translated by a model.
de: >-
  Flugzeug, Fahrrad, Vogel, Boot, Flasche, Bus, Auto, Katze, Stuhl, Kuh, Esstisch, Hund, Pferd, Motorrad, Person,
  Topfpflanze, Schaf, Sofa, Zug, Fernseher
fr: >-
  avion, vélo, oiseau, bateau, bouteille, bus, voiture, chat, chaise, vache, table à manger, chien, cheval, moto, personne,
  plante en pot, mouton, canapé, train, téléviseur
ru: >-
  самолёт, велосипед, птица, лодка, бутылка, автобус, автомобиль, кошка, стул, корова, обеденный стол, собака, лошадь,
  мотоцикл, человек, комнатное растение, овца, диван, поезд, телевизор
ja: 飛行機, 自転車, 鳥, ボート, 瓶, バス, 車, 猫, 椅子, 牛, 食卓, 犬, 馬, バイク, 人, 鉢植え, 羊, ソファ, 電車, テレビ
zh: 飞机, 自行车, 鸟, 船, 瓶子, 公共汽车, 汽车, 猫, 椅子, 牛, 餐桌, 狗, 马, 摩托车, 人, 盆栽, 羊, 沙发, 火车, 电视
