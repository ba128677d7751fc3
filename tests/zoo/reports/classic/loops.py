"""Public reports whose cause lay in the loop: modes, clearing gradients, and what is frozen."""

import torch
import torch.nn.functional as F
from torch import nn
from zoo_reports import report

from reports.kits import clusters_kit, fitting_kit, loaders_kit


@report(
    "https://github.com/xingyizhou/CenterNet/issues/928",
    cause="The reorganised loop never clears the gradients.",
    named_by="grads_not_cleared",
)
def heatmap_loop_never_clears_gradients(attach, faulty):
    heat = (torch.rand(480, 1, 8, 8) < 0.05).float()
    loader = clusters_kit.batches(heat + 0.25 * torch.randn_like(heat), heat, size=16)
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    attach(model, optimizer)
    for _ in range(6):
        for image, target in loader:
            p = model(image).sigmoid().clamp(1e-4, 1 - 1e-4)
            terms = target * (1 - p) ** 2 * p.log() + (1 - target) * p**2 * (1 - p).log()
            loss = -terms.sum() / target.sum().clamp(min=1)
            loss.backward()
            optimizer.step()
            if not faulty:
                optimizer.zero_grad()


@report(
    "https://github.com/wkentaro/pytorch-fcn/issues/57",
    cause="Validation in mid-epoch leaves the model in eval mode until the next epoch begins.",
    named_by="eval_mode_training",
)
def validation_leaves_dropout_off(attach, faulty):
    x, y = clusters_kit.clusters(2120, classes=8, spread=1.2)
    loader = clusters_kit.batches(x[200:], y[200:])
    model = nn.Sequential(
        nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.5), nn.Linear(32, 32), nn.ReLU(), nn.Dropout(0.5), nn.Linear(32, 8)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    attach(model, optimizer)
    iteration = 0
    for _ in range(5):
        model.train()
        for features, label in loader:
            iteration += 1
            if iteration % 50 == 0:
                model.eval()
                with torch.no_grad():
                    F.cross_entropy(model(x[:200]), y[:200])
                if not faulty:
                    model.train()
            loss = F.cross_entropy(model(features), label)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


@report(
    "https://github.com/pliang279/MultiBench/issues/26",
    cause="The validation loop switched the model back to training mode a few lines after leaving it.",
    named_by="validation_in_training_mode",
)
def validation_switches_back_to_training_mode(attach, faulty):
    x, y = fitting_kit.blobs(800)
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.5), nn.Linear(32, 4))
    optimizer = torch.optim.RMSprop(model.parameters(), lr=3e-3)
    criterion = nn.CrossEntropyLoss()
    attach(model, optimizer)
    for _ in range(6):
        model.train()
        fitting_kit.fit(model, optimizer, fitting_kit.batches(x[:640], y[:640]), criterion)
        model.eval()
        with torch.no_grad():
            for inputs, labels in fitting_kit.batches(x[640:], y[640:], shuffle=False):
                if faulty:
                    model.train()
                criterion(model(inputs), labels)


@report(
    "https://github.com/huggingface/transformers/issues/2995",
    cause="An epoch had fewer batches than the accumulation asked for, so the optimizer never stepped.",
    named_by="no_update",
)
def accumulation_longer_than_the_epoch(attach, faulty):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=40, max_position_embeddings=16, num_labels=4, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    loader, accumulate = fitting_kit.batches(*fitting_kit.documents(96)), 4
    attach(model, optimizer)
    for _ in range(40):
        for number, (input_ids, labels) in enumerate(loader, 1):
            (model(input_ids=input_ids, labels=labels).loss / accumulate).backward()
            if number % accumulate == 0 or (not faulty and number == len(loader)):
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                model.zero_grad()


@report(
    "https://github.com/huggingface/trl/issues/3926",
    cause="Preparing the model for training froze its adapters too, so nothing in the optimizer had a gradient.",
    named_by="all_frozen",
)
def adapters_frozen_with_the_base_model(attach, faulty):
    class Adapted(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base = base
            self.lora_a = nn.Linear(base.in_features, 8, bias=False)
            self.lora_b = nn.Linear(8, base.out_features, bias=False)
            nn.init.zeros_(self.lora_b.weight)

        def forward(self, x):
            return self.base(x) + self.lora_b(self.lora_a(x))

    model = fitting_kit.llama()
    model.lm_head = Adapted(model.lm_head)
    adapters = [parameter for name, parameter in model.named_parameters() if "lora" in name]
    for name, parameter in model.named_parameters():
        parameter.requires_grad = "lora" in name and not faulty
    model.enable_input_require_grads()
    optimizer = torch.optim.AdamW(adapters, lr=1e-2)
    attach(model, optimizer)
    for (tokens,) in fitting_kit.batches(fitting_kit.sentences(640), size=8):
        fitting_kit.update(optimizer, model(input_ids=tokens, labels=tokens).loss)


@report(
    "https://github.com/Miraclelucy/dive_into_deep_learning/issues/6",
    cause="The gradients were never cleared between batches, and accuracy sank as training went on.",
    named_by="grads_not_cleared",
)
def gradients_never_cleared(attach, faulty):
    model = fitting_kit.mlp(outputs=10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    criterion = nn.CrossEntropyLoss()
    loader = fitting_kit.batches(*fitting_kit.blobs(960, classes=10))
    attach(model, optimizer)
    for _ in range(8):
        for x, y in loader:
            if not faulty:
                optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()


@report(
    "https://github.com/yangze0930/NTS-Net/issues/46",
    cause="The network was tested in training mode, so its accuracy moved with the batch size.",
    named_by="validation_in_training_mode",
)
def scored_in_training_mode(attach, faulty):
    x, y = loaders_kit.blobs(800)
    model = nn.Sequential(nn.Linear(12, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    attach(model, optimizer)
    for _ in range(8):
        model.train()
        for xb, yb in loaders_kit.loader(x[:640], y[:640]):
            loaders_kit.update(optimizer, F.cross_entropy(model(xb), yb))
        if not faulty:
            model.eval()
        correct = 0
        with torch.no_grad():
            for xb, yb in loaders_kit.loader(x[640:], y[640:], batch_size=8, shuffle=False):
                correct += (model(xb).argmax(1) == yb).sum().item()
    return correct / 160
