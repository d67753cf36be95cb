"""The sentences about anchors that the terminal and the page share."""


def describe_setting(anchors: dict) -> str:
    """For the 'anchors' entry of `Checkup.as_dict`."""
    return (
        f'{anchors["config"]} at {anchors["input_size"]}, on {anchors["boxes"]:,} boxes in '
        f'{anchors["images"]:,} images of {anchors["split"]}'
    )


def outcome_table(anchors: dict) -> list[list[str]]:
    """Rows of text: a heading, then one measure a row, with the suggestion in a third column."""
    columns = [
        [
            '',
            f'Boxes with an anchor at IoU {anchors["positive_iou"]:g} or more',
            'Boxes with only a fallback claim',
            'Boxes with no anchor',
            'Anchors, object : ignore : background',
            'Implied prior_prob',
        ]
    ]
    for heading, outcome in (('now', anchors), ('suggested', anchors['suggestion'])):
        if outcome:
            shares = [f'{share:.1%}' for share in outcome['coverage'].values()]
            prior = f'{outcome["implied_prior"]:.2g}'
            columns.append([heading, *shares, _ratio(outcome['states']), prior])
    return [list(row) for row in zip(*columns)]


def _ratio(states: dict[str, int]) -> str:
    unit = max(states['object'], 1)
    ignore, background = states['ignore'] / unit, states['background'] / unit
    return f'{min(states["object"], 1)} : {ignore:,.1f} : {background:,.0f}'
