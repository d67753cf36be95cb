"""Count the operations of a forward and backward pass, beside stock MMDetection and torchvision.

Ours runs on the `meta` device, which takes a GPU's path and computes nothing. The peers read values
back as they go, so they run on the CPU, on small images. Their counts don't depend on the size.
A second table has the rest of a step, part by part.
"""

import argparse

import speed_cases as cases
import torch
from mmengine.registry import init_default_scope

from retina_plugin.benchmarking.operations import forward_and_backward, operations_of, rest_of_step
from retina_plugin.benchmarking.steps import torchvision_detector
from retina_plugin.benchmarking.synthetic import synthetic_batch
from retina_plugin.config.catalog import load_config

from mmdet.registry import MODELS  # isort: skip

SMALL = (96, 128)
OURS = {'retinanet_r50_fpn_focal': (800, 1344), 'retinanet_r18_fpn_focal_photo': (320, 320)}


def mmdet_pass(config, device, size, images):
    model = MODELS.build(load_config(config).model).to(device).train()
    return forward_and_backward(model, images, size)


def torchvision_pass(images):
    model = torchvision_detector(SMALL).train()
    samples = synthetic_batch(images, SMALL, 7, 80)['data_samples']
    truth = [dict(boxes=s.gt_instances.bboxes, labels=s.gt_instances.labels) for s in samples]
    pixels = list(torch.zeros(images, 3, *SMALL))

    def work():
        model.zero_grad()
        sum(model(pixels, truth).values()).backward()

    return work


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--batch-sizes', type=int, nargs='+', default=[2, 4, 16])
    sizes = parser.parse_args().batch_sizes
    init_default_scope('mmdet')
    rows = {
        **{
            name: lambda images, name=name: mmdet_pass(name, 'meta', OURS[name], images)
            for name in OURS
        },
        'stock': lambda images: mmdet_pass(cases.CONFIGS['stock'], 'cpu', SMALL, images),
        'torchvision': torchvision_pass,
    }
    print('| model |', ' | '.join(f'{images} images' for images in sizes), '|')
    print('|---' * (1 + len(sizes)) + '|')
    for name, make in rows.items():
        counts = (f'{operations_of(make(images)).total():,}' for images in sizes)
        print(f'| {name} |', ' | '.join(counts), '|')
    rests = {
        f'{name if name in OURS else "stock"}, {images} images': rest_of_step(
            load_config(name), images, ours=name in OURS
        )
        for name in (*OURS, cases.CONFIGS['stock'])
        for images in sorted({sizes[0], sizes[-1]})
    }
    parts = next(iter(rests.values()))
    print('\n| model |', ' | '.join(parts), '|')
    print('|---' * (1 + len(parts)) + '|')
    for name, counts in rests.items():
        print(f'| {name} |', ' | '.join(map(str, counts.values())), '|')


if __name__ == '__main__':
    main()
