"""Public reports, first made about other frameworks, written out in MindSpore's PyNative mode."""

import mindspore as ms
import numpy as np
from mindspore import dataset, nn, ops
from zoo_reports import report

from reports.kits import mindspore_kit


@report(
    "https://github.com/keras-team/keras/issues/255",
    cause="The scaled pixels were written back into an integer array, which turned all of them to zero.",
    named_by="input_scale",
)
def pixels_scaled_inside_an_integer_array(attach, faulty):
    x, y = mindspore_kit.blobs(features=64, classes=2)
    pixels = np.clip(128 + 40 * x, 0, 254).astype(np.uint8 if faulty else np.float32)
    pixels[:] = pixels / 255
    model = mindspore_kit.mlp(64, 2)
    optimizer = nn.Momentum(model.trainable_params(), learning_rate=0.03, momentum=0.9)
    attach(model, optimizer)
    step = mindspore_kit.stepper(model, optimizer, nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean"))
    for _ in range(3):
        for images, labels in mindspore_kit.shuffled(pixels.astype(np.float32), y):
            step(images, labels)


@report(
    "https://github.com/apache/mxnet/issues/4220",
    cause="The list of pictures was packed into records without a shuffle, so they came class by class.",
    named_by="sorted_by_class",
)
def records_packed_class_by_class(attach, faulty):
    x, y = mindspore_kit.blobs(640)
    order = np.argsort(y) if faulty else np.random.permutation(len(y))
    records = dataset.NumpySlicesDataset({"image": x[order], "label": y[order]}, shuffle=not faulty).batch(16)
    model = mindspore_kit.mlp()
    optimizer = nn.Momentum(model.trainable_params(), learning_rate=0.03, momentum=0.9)
    attach(model, optimizer)
    step = mindspore_kit.stepper(model, optimizer, nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean"))
    for _ in range(2):
        for batch in records.create_dict_iterator(num_epochs=1):
            step(batch["image"], batch["label"])


@report(
    "https://github.com/ialhashim/DenseDepth/issues/65",
    cause="Depth was normalized by dividing by it, so missing readings stored as zero became infinite targets.",
    named_by="nonfinite",
)
def zero_depth_inverted_to_infinity(attach, faulty):
    x, _ = mindspore_kit.blobs()
    depth = np.exp(1.5 + 0.3 * x[:, :4] + 0.05 * np.random.randn(640, 4)).astype(np.float32)
    depth[np.random.rand(640, 4) < 0.003] = 0
    if not faulty:
        depth[depth == 0] = np.median(depth)
    with np.errstate(divide="ignore"):
        targets = 10 / depth
    model = mindspore_kit.mlp()
    optimizer = nn.Adam(model.trainable_params(), learning_rate=1e-2)
    attach(model, optimizer)
    step = mindspore_kit.stepper(
        model, optimizer, lambda guess, truth: ops.abs(guess - truth).mean() + ((guess - truth) ** 2).mean()
    )
    for _ in range(3):
        for images, truth in mindspore_kit.shuffled(x, targets):
            step(images, truth)


@report(
    "https://github.com/tflearn/tflearn/pull/562",
    cause="The last layer applied a softmax and the loss, which expects logits, applied another.",
    named_by="activation_twice",
)
def softmax_layer_before_a_loss_on_logits(attach, faulty):
    x, y = mindspore_kit.blobs(classes=10)
    data = dataset.NumpySlicesDataset((x, np.eye(10, dtype=np.float32)[y]), ["x", "y"], shuffle=True).batch(32)
    model = nn.SequentialCell(
        nn.Dense(16, 32, activation="tanh"), nn.Dense(32, 10, activation="softmax" if faulty else None)
    )
    optimizer = nn.Adam(model.trainable_params(), learning_rate=1e-2)
    attach(model, optimizer)
    step = mindspore_kit.stepper(model, optimizer, nn.SoftmaxCrossEntropyWithLogits(reduction="mean"))
    for _ in range(3):
        for inputs, labels in data.create_tuple_iterator(num_epochs=1):
            step(inputs, labels)


@report(
    "https://github.com/udacity/deep-learning-v2-pytorch/issues/3",
    cause="The model was never put in evaluation mode, so dropout stayed on during validation.",
    named_by="validation_in_training_mode",
)
def dropout_left_on_for_validation(attach, faulty):
    x, y = mindspore_kit.blobs(640)
    model = nn.SequentialCell(nn.Dense(16, 32), nn.ReLU(), nn.Dropout(p=0.5), nn.Dense(32, 4))
    optimizer = nn.Momentum(model.trainable_params(), learning_rate=0.03, momentum=0.9)
    criterion = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
    attach(model, optimizer)
    step = mindspore_kit.stepper(model, optimizer, criterion)
    for _ in range(4):
        model.set_train()
        for inputs, labels in mindspore_kit.shuffled(x[:512], y[:512]):
            step(inputs, labels)
        if not faulty:
            model.set_train(False)
        for start in range(512, 640, 32):
            criterion(model(ms.Tensor(x[start : start + 32])), ms.Tensor(y[start : start + 32])).asnumpy()


@report(
    "https://github.com/juntang-zhuang/LadderNet/issues/1",
    cause="The published script carried a far larger learning rate than the one really used.",
    named_by="update_too_large lr_too_high",
)
def wrong_rate_in_the_script(attach, faulty):
    y = np.random.randint(2, size=640).astype(np.int32)
    x = (0.6 * np.random.randn(2, 12)[y] + np.random.randn(640, 12)).astype(np.float32)
    model = mindspore_kit.dense(12, 32, 2)
    optimizer = nn.Adam(model.trainable_params(), learning_rate=2.0 if faulty else 0.004)
    criterion = nn.CrossEntropyLoss()
    gradient = ms.value_and_grad(lambda a, b: criterion(model(a), b), None, optimizer.parameters)
    attach(model, optimizer)
    model.set_train()
    for _ in range(4):
        for rows in np.random.permutation(640).reshape(-1, 32):
            _, grads = gradient(ms.Tensor(x[rows]), ms.Tensor(y[rows]))
            optimizer(grads)


@report(
    "https://github.com/torch/demos/pull/6",
    cause="One input was in the tens and the other 0 or 1, so unscaled SGD did not converge.",
    named_by="update_too_large input_scale",
)
def age_beside_a_flag(attach, faulty):
    age, flag = np.random.normal(32, 3, 640), np.random.randint(2, size=640)
    y = np.digitize(age + 2 * flag + np.random.randn(640), [31.5, 34.5]).astype(np.int32)
    x = np.stack([age, flag], 1).astype(np.float32)
    if not faulty:
        x = (x - x.mean(0)) / x.std(0)
    ms.set_context(mode=ms.PYNATIVE_MODE)
    model = nn.SequentialCell(nn.Dense(2, 3), nn.LogSoftmax())
    optimizer = nn.SGD(model.trainable_params(), learning_rate=0.2)

    def forward(features, brand):
        return ops.nll_loss(model(features), brand)

    gradient = ms.value_and_grad(forward, None, optimizer.parameters)
    attach(model, optimizer)
    model.set_train()
    for _ in range(4):
        for i in range(0, 640, 32):
            _, grads = gradient(ms.Tensor(x[i : i + 32]), ms.Tensor(y[i : i + 32]))
            optimizer(grads)


@report(
    "https://github.com/ZeroE04/R-CenterNet/issues/61",
    cause="The training data was wrongly annotated, so the loss soon stopped at a high level.",
)
def wrongly_annotated_boxes(attach, faulty):
    x = np.random.randn(640, 10).astype(np.float32)
    boxes = np.tanh(x @ np.random.randn(10, 4) / 3) + 0.05 * np.random.randn(640, 4)
    if faulty:
        wrong = np.random.rand(640) < 0.6
        boxes[wrong] = np.random.uniform(-1, 1, (wrong.sum(), 4))
    boxes = boxes.astype(np.float32)
    model = mindspore_kit.dense(10, 32, 4)
    optimizer = nn.Adam(model.trainable_params(), learning_rate=0.01)

    def forward(batch):
        return (model(batch["features"]) - batch["boxes"]).abs().mean()

    gradient = ms.value_and_grad(forward, None, optimizer.parameters)
    attach(model, optimizer)
    model.set_train()
    for _ in range(4):
        for rows in np.random.permutation(640).reshape(-1, 32):
            _, grads = gradient({"features": ms.Tensor(x[rows]), "boxes": ms.Tensor(boxes[rows])})
            optimizer(grads)
