"""The label files of one small dataset, in the format of each labeling tool."""

import json

BOX = [20, 10, 60, 40]
YOLO_ROW = "1 0.2 0.25 0.2 0.3\n"
YOLO_NAMES = "names: [car, traffic cone]\n"


def create_voc_xml(name="traffic cone", box=BOX, extra="", size=(200, 100)):
    """VOC numbers pixels from 1, so xmin and ymin are written one higher."""
    left, top, right, bottom = box
    corners = f"<xmin>{left + 1}</xmin><ymin>{top + 1}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
    return (
        "<annotation><size><width>{}</width><height>{}</height></size>\n".format(*size)
        + f"<object><name>{name}</name>{extra}<bndbox>{corners}</bndbox></object></annotation>"
    )


def create_coco_json(*images, **annotation):
    return json.dumps(
        {
            "images": [{"id": index, "file_name": name} for index, name in enumerate(images)],
            "categories": [{"id": 7, "name": "car"}, {"id": 3, "name": "traffic cone"}],
            "annotations": [
                {"id": index, "image_id": index, "category_id": 3, "bbox": [20, 10, 40, 30]} | annotation
                for index in range(len(images))
            ],
        }
    )


def create_cvat_xml(shape='box xtl="20" ytl="10" xbr="60" ybr="40"'):
    return (
        f'<annotations><image name="a.jpg" subset="Train"><{shape} label="traffic cone"/></image>\n'
        f'<image name="b.jpg" subset="Validation"><{shape} label="traffic cone"/></image>'
        "</annotations>"
    )


def create_bdd_json(name):
    label = {"category": "traffic cone", "box2d": {"x1": 20, "y1": 10, "x2": 59, "y2": 39}}
    return json.dumps([{"name": name, "labels": [label, {"category": "lane", "poly2d": []}]}])


def create_labelme_file(*shapes):
    shapes = shapes or [{"shape_type": "rectangle", "points": [[60, 40], [20, 10]]}]
    shapes = [{"label": "traffic cone"} | shape for shape in shapes]
    return json.dumps(
        {"version": "5.5.0", "flags": {}, "shapes": shapes, "imageWidth": 200, "imageHeight": 100}
    )


STUDIO_REGION = {"x": 10, "y": 10, "width": 20, "height": 30, "rectanglelabels": ["traffic cone"]}


def create_studio_task(url, region=STUDIO_REGION):
    result = {"id": "r", "original_width": 200, "original_height": 100, "value": region}
    return {"id": 1, "annotations": [{"result": [result]}], "data": {"image": url}}


SCALABEL_CONFIG = '{"categories": [{"name": "car"}]}'
CSV_HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
CVAT_TRACK_XML = """<annotations><meta><task><source>clip.avi</source></task></meta><track label="car">
<box frame="2" outside="0" xtl="20" ytl="10" xbr="60" ybr="40"/>
<box frame="5" outside="0" xtl="20" ytl="10" xbr="60" ybr="40"/>
<box frame="6" outside="1" xtl="20" ytl="10" xbr="60" ybr="40"/></track></annotations>"""

LAYOUTS = {
    "labelme": {
        **dict.fromkeys(["train/a.jpg", "val/b.jfif"]),
        **dict.fromkeys(["train/a.json", "val/b.json"], create_labelme_file()),
    },
    "label studio json and json-min": {
        "train.json": json.dumps([create_studio_task("/data/upload/3/0a1b2c3d-a.jpg")]),
        "val.json": json.dumps([{"image": "/data/local-files/?d=day%201/b.jpg", "label": [STUDIO_REGION]}]),
        **dict.fromkeys(["images/a.jpg", "images/day 1/b.jpg", "images/day 2/b.jpg"]),
    },
    "roboflow csv": {
        "train/_annotations.csv": CSV_HEADER + "a.jpg,200,100,traffic cone,20,10,60,40\n",
        "valid/_annotations.csv": "b.jpg,20,10,60,40,traffic cone\n",
        **dict.fromkeys(["train/a.jpg", "valid/b.jpg"]),
    },
    "scalabel": {
        "train.json": f'{{"config": {SCALABEL_CONFIG}, "frames": {create_bdd_json("a.jpg")}}}',
        "val.json": f'{{"frames": {create_bdd_json("b.jpg")}, "config": {{"categories": []}}}}',
        **dict.fromkeys(["a.jpg", "b.jpg"]),
    },
    "ultralytics": {
        "data.yaml": "path: /else\ntrain: images/train\nval: [images/val]\nnames: {0: car, 1: traffic cone}",
        **dict.fromkeys(["images/train/a.jpg", "images/val/b.jpg"]),
        **dict.fromkeys(["labels/train/a.txt", "labels/val/b.txt"], YOLO_ROW),
    },
    "roboflow": {
        "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n" + YOLO_NAMES,
        "README.roboflow.txt": "Exported",
        **dict.fromkeys(["train/images/a.jpg", "valid/images/b.jpg"]),
        **dict.fromkeys(["train/labels/a.txt", "valid/labels/b.txt"], YOLO_ROW),
    },
    "darknet": {
        "obj.names": "\ufeffcar\r\ntraffic cone\r\n\r\n",
        "train.txt": "data/obj/a.jpg",
        "valid.txt": "C:\\data\\obj\\b.JPG",
        **dict.fromkeys(["obj/a.jpg", "obj/b.JPG"]),
        **dict.fromkeys(["obj/a.txt", "obj/b.txt"], "class\tx\ty\tw\th\r\n" + YOLO_ROW.replace(" ", "\t")),
    },
    "polygons": {
        "data.yml": "train: train\nval: val\n" + YOLO_NAMES,
        **dict.fromkeys(["train/a.jpg", "val/b.jpg"]),
        **dict.fromkeys(["train/a.txt", "val/b.txt"], "1 0.1 0.1 0.3 0.2 0.2 0.4"),
    },
    "devkit of two years": {
        "VOC2012/ImageSets/Main/trainval.txt": "a",
        "VOC2012/ImageSets/Main/test.txt": "never_labeled",
        "VOC2007/ImageSets/Main/test.txt": "b",
        "VOC2007/ImageSets/Main/car_test.txt": "b -1",
        **dict.fromkeys(["VOC2012/JPEGImages/a.jpg", "VOC2007/JPEGImages/b.jpg"]),
        **dict.fromkeys(["VOC2012/Annotations/a.xml", "VOC2007/Annotations/b.xml"], create_voc_xml()),
    },
    "labelimg": {
        "classes.txt": "car",
        **dict.fromkeys(["train/a.jpg", "test/b.png"]),
        "train/a.xml": "\ufeff" + create_voc_xml(),
        "test/b.XML": create_voc_xml("Traffic\xa0 Cone", [10, 5, 30, 20], size=(100, 50)).upper(),
    },
    "coco": {
        "annotations/instances_train2017.json": create_coco_json("a.jpg"),
        "annotations/instances_val2017.json": "\ufeff" + create_coco_json("b.jpg"),
        "annotations/captions_val2017.json": '{"images": [], "annotations": []}',
        **dict.fromkeys(["train2017/a.jpg", "val2017/b.jpg", "val2017/a.jpg"]),
    },
    "roboflow coco": {
        "train/_annotations.coco.json": create_coco_json("a.jpg"),
        "valid/_annotations.coco.json": create_coco_json("b.jpg"),
        **dict.fromkeys(["train/a.jpg", "valid/b.jpg", "train/b.jpg"]),
    },
    "cvat": {
        "annotations.xml": create_cvat_xml(),
        **dict.fromkeys(["images/a.jpg", "images/b.jpg", "images/unlisted.jpg"]),
    },
    "bdd100k": {
        "labels/det_train.json": create_bdd_json("a.jpg"),
        "labels/det_val.json": create_bdd_json("b.jpg"),
        **dict.fromkeys(["images/100k/train/a.jpg", "images/100k/val/b.jpg"]),
    },
}


def list_objects(sample):
    """Return the sorted (lowercase class name, box) pairs of `sample`."""
    return sorted(zip(map(str.lower, sample.names), sample.boxes.round(1).tolist(), strict=True))
