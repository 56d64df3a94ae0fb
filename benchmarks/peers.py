"""The peers of the ingest benchmark. Each takes the models folder and returns a function from a path to boxes.

Like facedex, each embeds the faces of 36 px and up that it finds, on one thread.
"""

import os

import cv2
import numpy as np

LEAST_FACE = 36


def _large_enough(box):
    return (box[2] - box[0]) * (box[3] - box[1]) >= LEAST_FACE**2


def opencv(models):
    """The same two networks as facedex: YuNet at a long side of 640, and MobileFaceNet."""
    detector = cv2.FaceDetectorYN.create(
        str(models / "mobilefacenet/face_detection_yunet_2023mar.onnx"), "", (320, 320), 0.6
    )
    embedder = cv2.FaceRecognizerSF.create(str(models / "peers/mobilefacenet_sface_layout.onnx"), "")

    def process(path):
        image = cv2.imread(path)
        scale = min(1, 640 / max(image.shape))
        small = image if scale == 1 else cv2.resize(image, None, fx=scale, fy=scale)
        detector.setInputSize(small.shape[1::-1])
        found = detector.detect(small)[1]
        boxes = []
        for face in [] if found is None else found / scale:
            if _large_enough(box := [*face[:2], *(face[:2] + face[2:4])]):
                embedder.feature(embedder.alignCrop(image, face))
                boxes.append(box)
        return boxes

    return process


def insightface(models):
    """SCRFD-2.5G at 640, and the same MobileFaceNet."""
    import onnxruntime
    from insightface.model_zoo import SCRFD, ArcFaceONNX
    from insightface.utils.face_align import norm_crop

    def load(kind, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return kind(str(path), onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]))

    detector = load(SCRFD, models / "peers/scrfd_2.5g.onnx")
    embedder = load(ArcFaceONNX, models / "mobilefacenet/mobilefacenet.onnx")

    def process(path):
        image = cv2.imread(path)
        faces = [
            face for face in zip(*detector.detect(image, input_size=(640, 640)), strict=True) if _large_enough(face[0])
        ]
        if faces:
            embedder.get_feat([norm_crop(image, landmarks) for _, landmarks in faces])
        return [box[:4] for box, _ in faces]

    return process


def facenet_pytorch(models):
    """MTCNN at a long side of 1280, and InceptionResnetV1 with seeded weights, which run as fast as real ones."""
    import torch
    from facenet_pytorch import MTCNN, InceptionResnetV1
    from PIL import Image

    torch.set_num_threads(1)
    torch.manual_seed(0)
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # the package's own weights are plain pickles
    detector, embedder = MTCNN(keep_all=True, min_face_size=40), InceptionResnetV1().eval()

    @torch.no_grad()
    def process(path):
        image = Image.open(path)
        width = image.width
        image.thumbnail((1280, 1280))
        image = image.convert("RGB")
        found = detector.detect(image)[0]
        boxes = [box for box in ([] if found is None else found * width / image.width) if _large_enough(box)]
        if boxes:
            embedder(detector.extract(image, np.array(boxes) * image.width / width, None))
        return boxes

    return process


PEERS = {"OpenCV": opencv, "InsightFace": insightface, "facenet-pytorch": facenet_pytorch}
