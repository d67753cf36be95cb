"""CPU time and memory of scoring made-up detections, beside pycocotools. Linux only.

    python benchmarks/scoring.py                    # pycocotools takes minutes and over 10 GB
    python benchmarks/scoring.py 12 1200 --peers pycocotools hotcoco faster_coco_eval
    python benchmarks/scoring.py 100k --peers --report

Each figure comes from a process of its own. A peer's includes building its index of the boxes and
reading each detection's match, which the thresholds need.
"""

import argparse
import contextlib
import importlib
import io
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from retina_plugin.evaluation.outcome import Evaluation
from retina_plugin.evaluation.records import ImageResult, Truth
from retina_plugin.evaluation.report import report
from retina_plugin.evaluation.scoring import score
from retina_plugin.runtime.boxes import to_xywh
from retina_plugin.runtime.merging import areas
from retina_plugin.toolkit.reports.error_page import write_errors

# Images, classes, labelled boxes an image, detections an image, and the image's side.
CASES = {
    '12': (1500, 12, 7, 100, 640),
    '1200': (1500, 1200, 7, 100, 640),
    'crowd': (1, 1, 3000, 6000, 6000),
    'coco': (5000, 80, 7, 100, 640),
    'coco10': (50_000, 80, 7, 100, 640),
    '100k': (100_000, 1200, 7, 30, 640),
}


def made_up(images, classes, boxes, detections, side, path):
    """Two detections lie near each box. The rest are anywhere, of any class, and score lower."""
    rng = np.random.default_rng(0)
    for image in range(images):
        corners = rng.uniform(0, side - 150, (detections, 2))
        found = np.c_[corners, corners + rng.uniform(20, 150, (detections, 2))]
        labels, scores = rng.integers(classes, size=detections), rng.beta(1, 12, detections)
        crowd = rng.random(boxes) < 0.01
        truth = Truth(
            found[:boxes].copy(), labels[:boxes].copy(), crowd, crowd, areas(found[:boxes])
        )
        near = slice(2 * boxes)
        found[near] = np.tile(truth.boxes, (2, 1)) + rng.uniform(-9, 9, (2 * boxes, 4))
        labels[near] = np.where(rng.random(2 * boxes) < 0.9, np.tile(truth.labels, 2), labels[-1])
        scores[near] = rng.beta(np.repeat([4, 1], boxes), 4)
        yield ImageResult(found, scores, labels, image, truth, path=path)


def ours(results, classes):
    return f'AP {score(results, classes).summary["mAP"]:.12f}'


def with_report(results, classes):
    names = [f'class {label}' for label in range(classes)]
    evaluation, folder = (
        Evaluation(names, results, score(results, classes)),
        Path(results[0].path).parent,
    )
    report(evaluation, folder)
    page = write_errors(evaluation, folder)
    return ', '.join(
        f'{f.name} {f.stat().st_size / 1e6:.1f} MB' for f in (page, folder / 'errors.csv')
    )


def peer(name, results, classes):
    if name == 'pycocotools':
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval
    else:
        library = importlib.import_module(name)
        COCO, COCOeval = library.COCO, getattr(library, 'COCOeval_faster', None) or library.COCOeval
    sides = []
    for key, parts in (
        ('iscrowd', [(each.truth, each.truth.crowd.astype(int)) for each in results]),
        ('score', [(each, each.scores) for each in results]),
    ):
        entries = []
        for image, (part, values) in enumerate(parts):
            for box, label, value in zip(
                to_xywh(part.boxes).tolist(), part.labels.tolist(), values.tolist()
            ):
                entry = dict(image_id=image, category_id=label, bbox=box, area=box[2] * box[3])
                entries.append(entry | {key: value, 'id': len(entries) + 1})
        sides.append(COCO())
        sides[-1].dataset = dict(
            images=[dict(id=image, width=1, height=1) for image in range(len(results))],
            categories=[dict(id=label, name=str(label)) for label in range(classes)],
            annotations=entries,
        )
        sides[-1].createIndex()
    coco = COCOeval(*sides, iouType='bbox')
    coco.params.maxDets = [10**6]
    coco.evaluate()
    coco.accumulate()
    _ = coco.evalImgs
    precision = np.asarray(coco.eval['precision'])[:, :, :, 0]
    return f'AP {precision[precision > -1].mean():.12f}'


def measure(case, name, work, *arguments):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    def child():
        before, start = peak(), time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            outcome = work(*arguments)
        seconds = time.process_time() - start
        print(
            f'{case:7} {name:17} {seconds:7.2f} s {peak() - before:7,.0f} MB  {outcome}', flush=True
        )

    process = multiprocessing.get_context('fork').Process(target=child)
    process.start()
    process.join()
    if process.exitcode:
        print(f'{case:7} {name:17} failed with status {process.exitcode}', flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument('cases', nargs='*', default=list(CASES)[:-1], help=', '.join(CASES))
    parser.add_argument('--peers', nargs='*', default=['pycocotools'])
    parser.add_argument('--report', action='store_true', help='also time the plots and errors.html')
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        picture = f'{folder}/picture.jpg'
        Image.effect_noise((640, 640), 64).save(picture)  # Noise makes the largest crops.
        for case in args.cases:
            results, classes = list(made_up(*CASES[case], picture)), CASES[case][1]
            measure(case, 'ours', ours, results, classes)
            if args.report:
                measure(case, 'ours with reports', with_report, results, classes)
            for name in args.peers:
                measure(case, name, peer, name, results, classes)


if __name__ == '__main__':
    main()
