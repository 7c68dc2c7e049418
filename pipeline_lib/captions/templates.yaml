# Per language:
#   templates: sentences for a class name, the base one first. Outside English they avoid articles, which would need
#              the name's gender. Spaces keep a Chinese or Japanese name from merging with its neighbours into one token
#   words:     the same eight words, for estimating the language's direction in embedding space
en:
  templates:
    - a photo of a {}.
    - a photo with a {} in it.
    - a close-up photo of a {}.
    - a photo with a small {} in the background.
    - a blurry photo of the {}.
    - a scene that shows {}.
    - a photo in which part of a {} is visible.
  words: [house, river, child, bread, book, window, fish, hand]
ar:
  templates: ["صورة {}.", "صورة يظهر فيها {}.", "صورة مقربة: {}.", "{} في الخلفية.", "{}"]
  words: [منزل, نهر, طفل, خبز, كتاب, نافذة, سمكة, يد]
cs:
  templates: ["fotografie: {}.", "na fotografii je {}.", "{} zblízka.", "v pozadí je {}.", "{}"]
  words: [dům, řeka, dítě, chléb, kniha, okno, ryba, ruka]
de:
  templates: ["ein Foto von {}.", "ein Bild mit {}.", "eine Nahaufnahme von {}.", "ein Foto mit {} im Hintergrund.", "{}"]
  words: [Haus, Fluss, Kind, Brot, Buch, Fenster, Fisch, Hand]
es:
  templates: ["una foto de {}.", "una imagen con {}.", "un primer plano de {}.", "una foto con {} al fondo.", "{}"]
  words: [casa, río, niño, pan, libro, ventana, pez, mano]
fr:
  templates: ["une photo de {}.", "une image avec {}.", "un gros plan de {}.", "une photo avec {} en arrière-plan.", "{}"]
  words: [maison, rivière, enfant, pain, livre, fenêtre, poisson, main]
hi:
  templates: ["{} की तस्वीर।", "इस तस्वीर में {} है।", "{} की पास से ली गई तस्वीर।", "पृष्ठभूमि में {} है।", "{}"]
  words: [घर, नदी, बच्चा, रोटी, किताब, खिड़की, मछली, हाथ]
id:
  templates: ["foto {}.", "gambar dengan {}.", "foto {} dari dekat.", "foto dengan {} di latar belakang.", "{}"]
  words: [rumah, sungai, anak, roti, buku, jendela, ikan, tangan]
it:
  templates: ["una foto di {}.", "un'immagine con {}.", "un primo piano di {}.", "una foto con {} sullo sfondo.", "{}"]
  words: [casa, fiume, bambino, pane, libro, finestra, pesce, mano]
ja:
  templates: ["{} の写真。", "{} が写っている写真。", "{} のクローズアップ写真。", "背景に {} がある写真。", "{}"]
  words: [家, 川, 子供, パン, 本, 窓, 魚, 手]
ko:
  templates: ["{} 사진.", "{} 있는 사진.", "{} 클로즈업 사진.", "배경에 {} 보이는 사진.", "{}"]
  words: [집, 강, 어린이, 빵, 책, 창문, 물고기, 손]
nl:
  templates: ["een foto van {}.", "een afbeelding met {}.", "een close-up van {}.", "een foto met {} op de achtergrond.", "{}"]
  words: [huis, rivier, kind, brood, boek, raam, vis, hand]
pl:
  templates: ["zdjęcie: {}.", "na zdjęciu jest {}.", "{} z bliska.", "w tle jest {}.", "{}"]
  words: [dom, rzeka, dziecko, chleb, książka, okno, ryba, dłoń]
pt:
  templates: ["uma foto de {}.", "uma imagem com {}.", "uma foto de {} de perto.", "uma foto com {} ao fundo.", "{}"]
  words: [casa, rio, criança, pão, livro, janela, peixe, mão]
ru:
  templates: ["фотография: {}.", "на фото {}.", "{} крупным планом.", "на заднем плане {}.", "{}"]
  words: [дом, река, ребёнок, хлеб, книга, окно, рыба, рука]
sv:
  templates: ["ett foto av {}.", "en bild med {}.", "en närbild av {}.", "ett foto med {} i bakgrunden.", "{}"]
  words: [hus, flod, barn, bröd, bok, fönster, fisk, hand]
tr:
  templates: ["{} fotoğrafı.", "içinde {} olan bir resim.", "yakın çekim {}.", "arka planda {} olan bir fotoğraf.", "{}"]
  words: [ev, nehir, çocuk, ekmek, kitap, pencere, balık, el]
uk:
  templates: ["фотографія: {}.", "на фото {}.", "{} зблизька.", "на задньому плані {}.", "{}"]
  words: [будинок, річка, дитина, хліб, книга, вікно, риба, рука]
vi:
  templates: ["ảnh chụp {}.", "bức ảnh có {}.", "ảnh cận cảnh {}.", "bức ảnh có {} ở phía sau.", "{}"]
  words: [ngôi nhà, dòng sông, trẻ em, bánh mì, quyển sách, cửa sổ, con cá, bàn tay]
zh:
  templates: ["一张 {} 的照片。", "图片里有 {} 。", "{} 的特写照片。", "背景里有 {} 的照片。", "{}"]
  words: [房子, 河, 孩子, 面包, 书, 窗户, 鱼, 手]
