"""Learn several labels per image, then list those that apply to a photo.

Run it in a folder that has `photo.jpg`, and `trays/` with images and a `labels.csv` as in docs/several-labels.md.
"""

from nhlora_hf import Classifier

classifier = Classifier.create("facebook/dinov2-small")
classifier.learn("trays", "v1", multi_label=True)

(prediction,) = classifier.predict(["photo.jpg"])
for label, score in prediction.labels or []:
    print(f"{label}: {score:.1%}")
