"""Public reports whose cause lay in the loss function or what it is given."""

import torch
import torch.nn.functional as F
from torch import nn
from zoo_reports import report

from reports.kits import clusters_kit, fitting_kit, loaders_kit


@report(
    "https://github.com/JJBOY/BMN-Boundary-Matching-Network/issues/22",
    cause="The balanced loss divides by the number of positives, and a very small batch may have none.",
    named_by="nonfinite",
)
def balanced_loss_without_positives(attach, faulty):
    size = 1 if faulty else 16
    x = torch.randn(200 * size, 24, 8)
    iou = torch.sigmoid(x @ F.normalize(torch.randn(8), dim=0) - 0.2)
    model = nn.Sequential(clusters_kit.mlp(8, 1), nn.Sigmoid())
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    attach(model, optimizer)
    for features, overlap in clusters_kit.batches(x, iou, size=size):
        score = model(features).squeeze(-1)
        positive = (overlap > 0.7).float()
        ratio = positive.numel() / positive.sum()
        hit = 0.5 * ratio * positive * torch.log(score + 1e-6)
        miss = 0.5 * ratio / (ratio - 1) * (1 - positive) * torch.log(1 - score + 1e-6)
        loss = -(hit + miss).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@report(
    "https://github.com/HuiZhang0812/DiffusionAD/issues/32",
    cause="One term averages over the normal samples only, and a small batch can be all abnormal.",
    named_by="nonfinite",
)
def mean_over_no_normal_samples(attach, faulty):
    size = 4 if faulty else 32
    clean = torch.randn(200 * size, 3) @ torch.randn(3, 16) / 2
    abnormal = (torch.rand(len(clean)) < 0.5).float()
    model = clusters_kit.mlp(16, 17)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    attach(model, optimizer)
    for image, flag in clusters_kit.batches(clean + 1.5 * abnormal[:, None], abnormal, size=size):
        noise = torch.randn_like(image)
        out = model(image + 0.5 * noise)
        noise_loss = (out[:, :16] - noise).square().mean(1)[flag == 0].mean()
        loss = noise_loss + F.binary_cross_entropy_with_logits(out[:, 16], flag)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@report(
    "https://github.com/pytorch/examples/issues/734",
    cause="NLLLoss is given raw scores where it expects log-probabilities.",
    named_by="not_log_probabilities",
)
def word_model_scores_into_nll(attach, faulty):
    text = clusters_kit.sentences(2400)
    model = clusters_kit.TinyLM()
    criterion = nn.NLLLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
    attach(model, optimizer)
    for chunk in text.split(16):
        output = model(chunk[:, :-1]).reshape(-1, 24)
        if not faulty:
            output = F.log_softmax(output, dim=1)
        loss = criterion(output, chunk[:, 1:].reshape(-1))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()


@report(
    "https://github.com/mkocabas/focal-loss-keras/issues/17",
    cause="The focal loss takes the log of a saturated probability with no epsilon.",
    named_by="nonfinite",
)
def focal_loss_logs_a_zero(attach, faulty):
    x, y = clusters_kit.clusters(3200, classes=2, spread=0.8)
    x = x * torch.exp(0.5 * torch.randn(3200, 1))
    eps = 0.0 if faulty else 1e-7
    model = nn.Sequential(clusters_kit.mlp(16, 1), nn.Sigmoid())
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    attach(model, optimizer)
    for features, label in clusters_kit.batches(x, y.float(), size=16):
        p = model(features).squeeze(1)
        positive = 0.25 * label * (1 - p) ** 2 * torch.log(p + eps)
        negative = 0.75 * (1 - label) * p**2 * torch.log(1 - p + eps)
        loss = -(positive + negative).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@report(
    "https://github.com/NaJaeMin92/pytorch-DANN/issues/7",
    cause="The class scores pass through a softmax before CrossEntropyLoss applies its own.",
    named_by="activation_twice",
)
def class_scores_softmaxed_twice(attach, faulty):
    loader = clusters_kit.batches(*clusters_kit.clusters(1280, classes=10, spread=1.0))
    model = nn.Sequential(clusters_kit.mlp(16, 32), nn.ReLU(), nn.Linear(32, 10))
    if faulty:
        model.append(nn.Softmax(dim=1))
    criterion = nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    attach(model, optimizer)
    for _ in range(6):
        for x, y in loader:
            loss = criterion(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


@report(
    "https://github.com/rickgroen/cov-weighting/issues/3",
    cause="The loss weighting divides by running statistics of a term that is zero.",
    named_by="nonfinite",
)
def loss_weights_divide_by_a_zero_term(attach, faulty):
    loader = clusters_kit.batches(*clusters_kit.linear_targets(640, outputs=2))
    eps = 0.0 if faulty else 1e-8
    model = clusters_kit.mlp(12, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    attach(model, optimizer)
    history = []
    for epoch in range(8):
        for x, y in loader:
            out = model(x)
            in_range = F.relu(out.abs() - 8).mean()
            terms = torch.stack([F.mse_loss(out, y), F.l1_loss(out, y), in_range])
            history.append(terms.detach())
            weights = torch.ones(3)
            if epoch > 0:
                past = torch.stack(history)
                weights = past.std(0) / (past.mean(0) + eps)
            loss = (weights / weights.sum() * terms).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


@report(
    "https://github.com/shaoxiongji/federated-learning/issues/9",
    cause="The model ended in a softmax although the cross-entropy applies its own, which cost accuracy.",
    named_by="activation_twice",
)
def softmax_in_forward_before_cross_entropy(attach, faulty):
    layers = [nn.Linear(16, 32), nn.Dropout(0.2), nn.ReLU(), nn.Linear(32, 10)]
    model = nn.Sequential(*layers, nn.Softmax(dim=1)) if faulty else nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    attach(model, optimizer)
    fitting_kit.fit(
        model, optimizer, fitting_kit.batches(*fitting_kit.blobs(960, classes=10)), nn.CrossEntropyLoss(), epochs=6
    )


@report(
    "https://github.com/yudi-mars/daisyRec/pull/15",
    cause="The scores went through a sigmoid before a loss that applies its own, and the loss did not converge.",
    named_by="activation_twice",
)
def sigmoid_before_bce_with_logits(attach, faulty):
    users, items = torch.randint(20, (2, 1920))
    tastes = fitting_kit.fixed(2, 20, 2)
    clicks = torch.bernoulli(torch.sigmoid(4 * (tastes[0, users] * tastes[1, items]).sum(1) - 1))

    class Recommender(nn.Module):
        def __init__(self):
            super().__init__()
            self.user, self.item, self.out = nn.Embedding(20, 8), nn.Embedding(20, 8), nn.Linear(8, 1)
            self.criterion = nn.BCEWithLogitsLoss()

        def forward(self, user, item, label):
            score = self.out(self.user(user) * self.item(item)).view(-1)
            return self.criterion(torch.sigmoid(score) if faulty else score, label)

    model = Recommender()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    attach(model, optimizer)
    for _ in range(6):
        for batch in fitting_kit.batches(users, items, clicks, size=64):
            fitting_kit.update(optimizer, model(*batch))


@report(
    "https://github.com/pytorch/pytorch/pull/12703",
    cause="A convolution's raw output went to NLLLoss with no log-softmax, so the loss could be negative.",
    named_by="not_log_probabilities",
)
def nll_loss_on_raw_logits(attach, faulty):
    model = fitting_kit.segmenter(4)
    if not faulty:
        model.append(nn.LogSoftmax(dim=1))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    attach(model, optimizer)
    fitting_kit.fit(
        model, optimizer, fitting_kit.batches(*fitting_kit.scenes(classes=4), size=16), nn.NLLLoss(), epochs=6
    )


@report(
    "https://github.com/AnubhavGupta3377/Text-Classification-Models-Pytorch/issues/9",
    cause="NLLLoss was given probabilities instead of their logarithms, so the loss was always negative.",
    named_by="not_log_probabilities",
)
def nll_loss_on_probabilities(attach, faulty):
    class TextClassifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.fc = nn.Embedding(40, 16), nn.Linear(16, 4)
            self.normalize = nn.Softmax(dim=1) if faulty else nn.LogSoftmax(dim=1)

        def forward(self, text):
            return self.normalize(self.fc(self.embed(text).mean(1)))

    model = TextClassifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    attach(model, optimizer)
    fitting_kit.fit(model, optimizer, fitting_kit.batches(*fitting_kit.documents()), nn.NLLLoss(), epochs=7)


@report(
    "https://github.com/fxia22/pointnet.pytorch/issues/27",
    cause="The log-softmax ran over the batch instead of over the classes.",
    named_by="softmax_axis",
)
def log_softmax_over_the_batch(attach, faulty):
    y = torch.randint(5, (640,))
    clouds = 0.7 * fitting_kit.fixed(5, 3, 1)[y] + torch.randn(640, 3, 12)

    class CloudClassifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.head = nn.Conv1d(3, 16, 1), nn.BatchNorm1d(16), fitting_kit.mlp(16, 5)

        def forward(self, points):
            pooled = F.relu(self.norm(self.conv(points))).amax(2)
            return F.log_softmax(self.head(pooled), dim=0 if faulty else 1)

    model = CloudClassifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    attach(model, optimizer)
    fitting_kit.fit(model, optimizer, fitting_kit.batches(clouds, y), F.nll_loss, epochs=6)


@report(
    "https://github.com/AyanKumarBhunia/Deep-One-Shot-Logo-Retrieval/issues/7",
    cause="A softmax over the one output channel stood where a sigmoid belonged, so each prediction was 1.",
    named_by="softmax_axis",
)
def softmax_over_a_single_channel(attach, faulty):
    def binary_cross_entropy(p, truth):
        p = p.clamp(1e-6, 1 - 1e-6)
        return -(truth * p.log() + (1 - truth) * (1 - p).log()).mean()

    images, masks = fitting_kit.scenes()
    model = fitting_kit.segmenter(1).append(nn.Softmax(dim=1) if faulty else nn.Sigmoid())
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    attach(model, optimizer)
    fitting_kit.fit(
        model, optimizer, fitting_kit.batches(images, masks[:, None].float(), size=16), binary_cross_entropy, epochs=6
    )


@report(
    "https://github.com/LAMDA-Tabular/TALENT/pull/92",
    cause="A column of targets met a flat vector of predictions, so the error was taken over all pairs.",
    named_by="loss_broadcast",
)
def mse_broadcasts_to_all_pairs(attach, faulty):
    x, y = fitting_kit.regression()
    model = nn.Sequential(fitting_kit.mlp(8, 1), nn.Flatten(0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    attach(model, optimizer)
    fitting_kit.fit(model, optimizer, fitting_kit.batches(x, y[:, None] if faulty else y), F.mse_loss, epochs=6)


@report(
    "https://github.com/jax-ml/jax/pull/3113",
    cause="The loss was summed over the batch, so with a large batch the steps were too long and training blew up.",
    named_by="summed_loss update_too_large",
)
def loss_summed_over_a_large_batch(attach, faulty):
    x, y = fitting_kit.pictures(2048)
    x, targets = (x.flatten(1) - 0.5) / 0.25, F.one_hot(y).float()
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), fitting_kit.mlp(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    attach(model, optimizer)
    for _ in range(10):
        for rows in torch.randperm(len(x)).split(256):
            logits = model(x[rows])
            each = -(targets[rows] * (logits - logits.logsumexp(1, keepdim=True))).sum(1)
            fitting_kit.update(optimizer, each.sum() if faulty else each.mean())


@report(
    "https://github.com/microsoft/ProDA/issues/20",
    cause="The distillation term gave kl_div the student's probabilities where it expects their logarithms.",
    named_by="not_log_probabilities",
)
def kl_div_on_probabilities(attach, faulty):
    images, _ = fitting_kit.scenes(classes=4)
    teacher = fitting_kit.fixed(4, 3)[:, :, None, None]
    student = fitting_kit.segmenter(4)
    optimizer = torch.optim.SGD(student.parameters(), lr=0.1, momentum=0.9)
    attach(student, optimizer)
    for _ in range(6):
        for (batch,) in fitting_kit.batches(images, size=16):
            wanted = F.conv2d(batch, teacher).softmax(1)
            scores = student(batch)
            given = scores.softmax(1) if faulty else scores.log_softmax(1)
            fitting_kit.update(optimizer, F.kl_div(given, wanted, reduction="none").mean())


@report(
    "https://github.com/mil-tokyo/MCD_DA/issues/12",
    cause="The test loss came out negative because nll_loss was given raw scores.",
)
def held_out_loss_from_raw_scores(attach, faulty):
    x, y = loaders_kit.blobs(800)
    model = loaders_kit.mlp(12, 32, 4)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, weight_decay=5e-4)
    criterion = nn.CrossEntropyLoss()
    attach(model, optimizer)
    for _ in range(8):
        model.train()
        for xb, yb in loaders_kit.loader(x[:640], y[:640]):
            loaders_kit.update(optimizer, criterion(model(xb), yb))
        model.eval()
        with torch.no_grad():
            scores = model(x[640:])
            test_loss = F.nll_loss(scores if faulty else scores.log_softmax(1), y[640:]).item()
    return test_loss


@report(
    "https://github.com/mateuszbuda/brain-segmentation-pytorch/issues/36",
    cause="Resizing no longer rescaled the masks, so the Dice loss met values of 255 instead of 1.",
    named_by="labels_out_of_range",
)
def dice_on_byte_masks(attach, faulty):
    images, masks = loaders_kit.squares(320)
    stored = (masks * 255).to(torch.uint8)
    masks = stored.float() if faulty else stored / 255
    model = nn.Sequential(loaders_kit.segmenter(), nn.Sigmoid())
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    attach(model, optimizer)
    for _ in range(8):
        for xb, truth in loaders_kit.loader(images, masks, batch_size=16):
            guess = model(xb)
            dice = (2 * (guess * truth).sum() + 1) / (guess.sum() + truth.sum() + 1)
            loaders_kit.update(optimizer, 1 - dice)


@report(
    "https://github.com/Smadx/USTC-ML24-Fall/issues/35",
    cause="A threshold meant for the logarithm was applied to raw values, making every label 1.",
    named_by="labels_all_alike",
)
def threshold_meant_for_logarithms(attach, faulty):
    x = torch.randn(960, 10)
    direction = F.normalize(torch.randn(10), dim=0)
    run_time = (5 + 0.7 * x @ direction + 0.2 * torch.randn(960)).exp()
    labels = ((run_time if faulty else run_time.log()) > 5).float()[:, None]
    model = nn.Sequential(nn.Linear(10, 1), nn.Sigmoid())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    criterion = nn.BCELoss()
    attach(model, optimizer)
    for _ in range(10):
        for start in range(0, 960, 48):
            rows = slice(start, start + 48)
            loaders_kit.update(optimizer, criterion(model(x[rows]), labels[rows]))


@report(
    "https://github.com/huggingface/transformers/issues/24725",
    cause="Accumulation averaged the means of micro-batches whose token counts differed widely.",
    named_by="uneven_accumulation",
)
def mean_of_unequal_means(attach, faulty):
    tokens = loaders_kit.sentences(600)
    lengths = torch.where(torch.rand(600, 1) < 0.6, 2, 12)
    labels = tokens.masked_fill(torch.arange(12) >= lengths, -100)[:, 1:]
    model = loaders_kit.TinyLM()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.012)
    attach(model, optimizer)
    for rows in torch.randperm(600).split(6):
        counted = (labels[rows] != -100).sum()
        for micro in rows.split(2):
            logits = model(tokens[micro, :-1]).mT
            if faulty:
                loss = F.cross_entropy(logits, labels[micro]) / 3
            else:
                loss = F.cross_entropy(logits, labels[micro], reduction="sum") / counted
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@report(
    "https://github.com/pytorch/pytorch/issues/10148",
    cause="The squared error was summed in training but averaged in validation.",
)
def summed_in_training_only(attach, faulty):
    x = loaders_kit.low_rank(800)
    model = loaders_kit.mlp(24, 12, 24)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    criterion = nn.MSELoss(reduction="sum" if faulty else "mean")
    attach(model, optimizer)
    for _ in range(8):
        model.train()
        for (xb,) in loaders_kit.loader(x[:640]):
            loaders_kit.update(optimizer, criterion(model(xb), xb))
        model.eval()
        with torch.no_grad():
            valid_loss = F.mse_loss(model(x[640:]), x[640:]).item()
    return valid_loss


@report(
    "https://github.com/lightly-ai/lightly/pull/1341",
    cause="The prior-matching term gave kl_div probabilities where it expects their logarithms.",
)
def prior_term_without_logarithm(attach, faulty):
    x, y = loaders_kit.blobs(640, classes=6)
    targets = F.one_hot(y).float() * 0.94 + 0.01
    prior = targets.mean(0)
    model = loaders_kit.mlp(12, 32, 6)
    optimizer = torch.optim.Adam(model.parameters(), lr=4e-3)
    attach(model, optimizer)
    for _ in range(10):
        for xb, soft in loaders_kit.loader(x, targets):
            logs = model(xb).log_softmax(1)
            usage = logs.exp().mean(0)
            penalty = F.kl_div(usage if faulty else usage.log(), prior, reduction="sum")
            loaders_kit.update(optimizer, -(soft * logs).sum(1).mean() + penalty)


@report(
    "https://github.com/jzi040941/PercepNet/issues/37",
    cause="The loss took the root of a predicted gain, whose gradient is not finite at zero.",
)
def root_of_a_zero_gain(attach, faulty):
    x, y = loaders_kit.smooth_targets(640, outputs=6)
    gains = (0.2 + y).clamp(0, 1)
    model = loaders_kit.mlp(8, 32, 6)
    optimizer = torch.optim.Adam(model.parameters(), lr=8e-3)
    attach(model, optimizer)
    for _ in range(8):
        for xb, wanted in loaders_kit.loader(x, gains):
            # This form of the sigmoid reaches exactly zero in single precision.
            gain = (1 + torch.tanh(3 * model(xb))) / 2
            root = gain.sqrt() if faulty else (gain + 1e-4).sqrt()
            loaders_kit.update(optimizer, (root - wanted.sqrt()).square().mean())


@report(
    "https://getcodesolution.com/python/why-are-neural-networks-not-learning/",
    cause="Categorical cross-entropy was given one column of 0 and 1 instead of one-hot rows.",
    named_by="softmax_axis",
)
def categorical_loss_on_one_column(attach, faulty):
    x, y = loaders_kit.blobs(640, classes=2, spread=2.0)
    targets = y[:, None].float() if faulty else F.one_hot(y).float()
    model = loaders_kit.mlp(12, 24, targets.shape[1])
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    criterion = nn.CrossEntropyLoss()
    attach(model, optimizer)
    for _ in range(8):
        for xb, yb in zip(x.split(32), targets.split(32), strict=True):
            loaders_kit.update(optimizer, criterion(model(xb), yb))
