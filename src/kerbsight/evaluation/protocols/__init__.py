"""The COCO, VOC, KITTI and WOG-YOLO evaluation protocols."""
