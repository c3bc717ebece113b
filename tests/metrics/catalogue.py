"""Stock metrics by field, each with a maker of random batches."""

import functools
import random

import torch
import torchmetrics as tm
from torchmetrics import (
    audio,
    classification,
    clustering,
    detection,
    image,
    nominal,
    regression,
    retrieval,
    segmentation,
    text,
    wrappers,
)
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.mifid import MemorizationInformedFrechetInceptionDistance


def binary(n):
    return torch.rand(n), torch.arange(n) % 2


def multiclass(n):
    return torch.randn(n, 3).softmax(1), torch.randint(3, (n,))


def multilabel(n):
    return torch.rand(n, 3), torch.randint(2, (n, 3))


def labels(n, *shape):
    return tuple(torch.randint(3, (2, n, *shape)))


def label_maps(n):
    return labels(n, 4, 4)


def one_hot_maps(n):
    return tuple(torch.randint(2, (2, n, 3, 4, 4)))


def points(n):
    return torch.randn(n, 2), torch.arange(n) % 2


def values(n):
    return (torch.randn(n),)


def numbers(n, *shape):
    return tuple(0.5 + torch.rand(2, n, *shape))


def vectors(n):
    return numbers(n, 3)


def images(n):
    return tuple(torch.rand(2, n // 2, 3, 16, 16))


def generated(n):
    return torch.rand(n, 4) + n % 2, n % 2 == 0


def searches(n):
    return *binary(n), torch.randint(3, (n,))


def sentences(n):
    choice = random.Random(n)
    return tuple([" ".join(choice.choices("abcd", k=6)) for _ in range(n)] for _ in range(2))


def translations(n):
    guesses, truths = sentences(n)
    return guesses, [[truth] for truth in truths]


def tokens(n):
    return torch.randn(n, 4, 5), torch.randint(5, (n, 4))


def scenes(n):
    def objects(count):
        corners = 3 * torch.rand(count, 2)
        boxes = torch.cat([corners, corners + 10], 1)
        masks = torch.rand(count, 6, 6) < 0.85
        return {"boxes": boxes, "masks": masks, "labels": torch.randint(2, (count,))}

    guesses = [objects(count) | {"scores": torch.rand(count)} for count in range(n - 3)]
    return guesses, [objects((count + 1) % 3) for count in range(n - 3)]


def tasks(n):
    return tuple({"a": a, "b": b} for a, b in zip(binary(n), numbers(n), strict=True))


class Features(torch.nn.Identity):
    num_features = 4


def _each(module, names, batch, **arguments):
    for name in names.split():
        shown = ", ".join(f"{key}={value}" for key, value in arguments.items())
        yield f"{name}({shown})", (functools.partial(getattr(module, name), **arguments), batch)


_BY_TASK = """Accuracy AUROC AveragePrecision ConfusionMatrix F1Score HammingDistance JaccardIndex
    MatthewsCorrCoef Precision PrecisionRecallCurve Recall ROC Specificity StatScores"""
_SAMPLEWISE = {"task": "multiclass", "num_classes": 3, "multidim_average": "samplewise"}
_FIELDS = {
    "classification": [
        _each(tm, f"{_BY_TASK} CalibrationError CohenKappa HingeLoss", binary, task="binary"),
        _each(tm, f"{_BY_TASK} CohenKappa", multiclass, task="multiclass", num_classes=3),
        _each(tm, "AUROC ExactMatch F1Score", multilabel, task="multilabel", num_labels=3),
        _each(tm, "AUROC AveragePrecision", binary, task="binary", thresholds=5),
        _each(tm, "Accuracy ExactMatch", label_maps, **_SAMPLEWISE),
        _each(classification, "MultilabelRankingLoss", multilabel, num_labels=3),
    ],
    "regression": [
        _each(
            regression,
            """ConcordanceCorrCoef ExplainedVariance KendallRankCorrCoef LogCoshError
            MeanAbsoluteError MeanAbsolutePercentageError MeanSquaredError MeanSquaredLogError
            NormalizedRootMeanSquaredError PearsonCorrCoef R2Score RelativeSquaredError
            SpearmanCorrCoef TweedieDevianceScore WeightedMeanAbsolutePercentageError""",
            numbers,
        ),
        _each(regression, "CosineSimilarity KLDivergence", vectors),
        _each(regression, "ExplainedVariance R2Score", vectors, multioutput="raw_values"),
        _each(regression, "PearsonCorrCoef MeanSquaredError", vectors, num_outputs=3),
        _each(regression, "NormalizedRootMeanSquaredError", vectors, num_outputs=3),
        _each(regression, "NormalizedRootMeanSquaredError", numbers, normalization="range"),
        _each(regression, "MinkowskiDistance", numbers, p=3),
    ],
    "retrieval": [
        _each(
            retrieval,
            """RetrievalAUROC RetrievalFallOut RetrievalHitRate RetrievalMAP RetrievalMRR
            RetrievalNormalizedDCG RetrievalPrecision RetrievalPrecisionRecallCurve
            RetrievalRecall RetrievalRPrecision""",
            searches,
        ),
    ],
    "clustering": [
        _each(
            clustering,
            """AdjustedMutualInfoScore AdjustedRandScore CompletenessScore FowlkesMallowsIndex
            MutualInfoScore NormalizedMutualInfoScore RandScore VMeasureScore""",
            labels,
        ),
        _each(clustering, "CalinskiHarabaszScore DaviesBouldinScore DunnIndex", points),
        _each(nominal, "TheilsU PearsonsContingencyCoefficient", labels, num_classes=3),
    ],
    "text": [
        _each(text, "CharErrorRate EditDistance WordErrorRate WordInfoLost", sentences),
        _each(text, "EditDistance", sentences, reduction="none"),
        _each(text, "BLEUScore CHRFScore SacreBLEUScore", translations),
        _each(
            text,
            "CHRFScore ExtendedEditDistance TranslationEditRate",
            translations,
            return_sentence_level_score=True,
        ),
        _each(text, "Perplexity", tokens),
    ],
    "image": [
        _each(
            image,
            """ErrorRelativeGlobalDimensionlessSynthesis RelativeAverageSpectralError
            RootMeanSquaredErrorUsingSlidingWindow SpatialCorrelationCoefficient
            SpectralAngleMapper SpectralDistortionIndex StructuralSimilarityIndexMeasure
            UniversalImageQualityIndex""",
            images,
        ),
        _each(image, "PeakSignalNoiseRatio", images, data_range=0.9),
        _each(image, "StructuralSimilarityIndexMeasure", images, reduction="none"),
        _each(segmentation, "MeanIoU DiceScore GeneralizedDiceScore", one_hot_maps, num_classes=3),
        _each(audio, "SignalNoiseRatio ScaleInvariantSignalDistortionRatio", vectors),
    ],
    "detection": [
        _each(detection, "IntersectionOverUnion GeneralizedIntersectionOverUnion", scenes),
        _each(detection, "MeanAveragePrecision", scenes, class_metrics=True),
        _each(detection, "MeanAveragePrecision", scenes, iou_type="segm"),
        _each(detection, "MeanAveragePrecision", scenes, iou_type=("bbox", "segm")),
    ],
    "aggregation": [_each(tm, "CatMetric MaxMetric MeanMetric MinMetric SumMetric", values)],
}
FIELDS = {field: dict(item for each in made for item in each) for field, made in _FIELDS.items()}
FIELDS["image"] |= {
    cls.__name__: (functools.partial(cls, Features()), generated)
    for cls in (FrechetInceptionDistance, MemorizationInformedFrechetInceptionDistance)
}
FIELDS["wrappers"] = {
    "Classwise": (
        lambda: wrappers.ClasswiseWrapper(classification.MulticlassRecall(3, average=None)),
        multiclass,
    ),
    "MinMax": (lambda: wrappers.MinMaxMetric(classification.BinaryAUROC()), binary),
    "Multioutput": (lambda: wrappers.MultioutputWrapper(tm.SpearmanCorrCoef(), 3), vectors),
    "Multitask": (
        lambda: wrappers.MultitaskWrapper(
            {"a": tm.MetricCollection([classification.BinaryAUROC()]), "b": tm.R2Score()}
        ),
        tasks,
    ),
    "BinaryTarget": (
        lambda: wrappers.BinaryTargetTransformer(classification.BinaryAUROC(), threshold=1.0),
        numbers,
    ),
    # Resampling a constant changes nothing.
    "BootStrapper": (
        lambda: wrappers.BootStrapper(tm.SumMetric(), 4, sampling_strategy="multinomial"),
        lambda n: (torch.ones(n),),
    ),
    "Running": (lambda: wrappers.Running(tm.MeanSquaredError(), window=4), numbers),
    "composition": (lambda: 2 * tm.MeanAbsoluteError() - tm.PearsonCorrCoef(), numbers),
}
