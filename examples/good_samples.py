"""Find defects after learning only good parts, and name a defect once there are examples of it.

Run it in a folder that has `parts/good/*.jpg`, `defects/NAME/*.jpg` and `photo.jpg`.
"""

from nhlora_hf import Classifier

classifier = Classifier.create("facebook/dinov2-small")
classifier.learn("parts", "v1", normal="good")
classifier.heat_map("photo.jpg").save("heat.jpg")

classifier.learn("defects", "v2")
(prediction,) = classifier.predict(["photo.jpg"], reject_rate=0.02)  # 2% false alarms
print(f"{prediction.label or 'unknown defect'}, anomaly {prediction.anomaly:.2f}")
