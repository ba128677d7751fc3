"""Sound programs with unusual habits in optimizers and accumulation."""

import random

import schedulefree
import torch
import torch.nn.functional as F
from schedulefree import AdamWScheduleFree
from transformers import get_cosine_with_hard_restarts_schedule_with_warmup
from zoo_reports import healthy

from reports.kits import counting_kit, successors_kit, tiny_gpt_kit, walks_kit


@healthy
def muon_beside_adamw_with_growing_context(attach):
    """Two optimizers, a head that starts at zero, a padded vocabulary and sequences that lengthen."""
    model = walks_kit.llama(vocab_size=64)
    torch.nn.init.zeros_(model.lm_head.weight)
    matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    optimizers = [torch.optim.Muon(matrices, lr=5e-3), torch.optim.AdamW(rest, lr=6e-3, betas=(0.8, 0.95))]
    probe = attach(model, optimizers)
    for step in range(60):
        length = 8 * 2 ** (step // 20)
        ids = walks_kit.walks(256 // length, length)
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        probe.log(train_loss=loss.item())


@healthy
def schedule_free_with_evaluation_swaps(attach):
    """The optimizer swaps the weights for their average around each evaluation."""
    model = walks_kit.llama()
    held_out = walks_kit.sentence_batch(32)
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=8e-3, warmup_steps=5)
    probe = attach(model, optimizer)
    optimizer.train()
    for step in range(1, 61):
        loss = model(**walks_kit.sentence_batch()).loss
        walks_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item())
        if step % 10 == 0:
            model.eval()
            optimizer.eval()
            with torch.no_grad():
                probe.log(eval_loss=model(**held_out).loss.item())
            model.train()
            optimizer.train()


@healthy
def summed_loss_divided_after_accumulation(attach):
    """Labels are shifted by hand, a varying number of micro-batches is summed, and gradients are then divided."""
    model = walks_kit.llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    scheduler = get_cosine_with_hard_restarts_schedule_with_warmup(optimizer, 3, 45, num_cycles=2)
    probe = attach(model, optimizer)
    for _ in range(45):
        total, tokens = 0.0, 0
        while tokens < 130:
            batch = walks_kit.sentence_batch(6)
            logits = model(batch["input_ids"][:, :-1], attention_mask=batch["attention_mask"][:, :-1]).logits
            targets = batch["labels"][:, 1:]
            loss = F.cross_entropy(logits.transpose(1, 2), targets, reduction="sum")
            loss.backward()
            total, tokens = total + loss.item(), tokens + int((targets != walks_kit.IGNORE).sum())
        for parameter in model.parameters():
            parameter.grad /= tokens
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad(set_to_none=False)
        probe.log(loss=total / tokens, lr=scheduler.get_last_lr()[0])


@healthy
def one_layer_trained_at_a_time(attach):
    """LISA: the embedding and head always train, and the one unfrozen layer changes every five steps."""
    model = walks_kit.pretrained(walks_kit.llama(num_hidden_layers=4), steps=25)
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    probe = attach(model, optimizer)
    for step in range(60):
        if step % 5 == 0:
            model.model.layers.requires_grad_(False)
            model.model.layers[int(torch.randint(4, ()))].requires_grad_(True)
        loss = model(**walks_kit.collate([walks_kit.sentence(stride=2) for _ in range(16)])).loss
        norm = walks_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)


@healthy
def a_few_layers_at_a_time(attach):
    """As in LISA: the embeddings and head always train, and one block, drawn anew every ten steps, with them."""
    model = counting_kit.llama(num_hidden_layers=4)
    optimizer = counting_kit.adamw(model)
    probe = attach(model, optimizer)
    for step in range(60):
        if step % 10 == 0:
            model.model.layers.requires_grad_(False)
            model.model.layers[counting_kit.pick(0, 3)].requires_grad_(True)
        loss = model(**counting_kit.text_batch()).loss
        probe.log(loss=loss.item(), grad_norm=counting_kit.update(model, optimizer, loss))


@healthy
def muon_beside_adamw_with_growing_context_on_counting(attach):
    """Two optimizers, output projections that start at zero, and sequences that grow during the run."""
    model = counting_kit.llama()
    for layer in model.model.layers:
        torch.nn.init.zeros_(layer.self_attn.o_proj.weight)
        torch.nn.init.zeros_(layer.mlp.down_proj.weight)
    matrices = {name: p for name, p in model.named_parameters() if ".layers." in name and p.ndim == 2}
    others = [p for name, p in model.named_parameters() if name not in matrices]
    optimizers = [torch.optim.Muon(list(matrices.values()), lr=0.01), torch.optim.AdamW(others, lr=5e-3)]
    probe = attach(model, optimizers)
    for step in range(48):
        length = 8 * 2 ** (step // 16)
        loss = model(**counting_kit.text_batch(256 // length, shortest=length, longest=length)).loss
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        probe.log(train_loss=loss.item(), seq_len=length)


@healthy
def summed_losses_with_schedule_free_optimizer(attach):
    """Gradients are divided by the token count after accumulation, and validation swaps the weights in place."""
    model, held_out = counting_kit.llama(), counting_kit.text_batch(32)
    optimizer = AdamWScheduleFree(model.parameters(), lr=1e-2, warmup_steps=5)
    probe = attach(model, optimizer)
    optimizer.train()
    for step in range(1, 51):
        total, tokens = 0.0, 0
        for _ in range(3):
            batch = counting_kit.text_batch(4)
            targets = batch.pop("labels")[:, 1:]
            loss = F.cross_entropy(model(**batch).logits[:, :-1].transpose(1, 2), targets, reduction="sum")
            loss.backward()
            total, tokens = total + loss.item(), tokens + int((targets != -100).sum())
        for weight in model.parameters():
            weight.grad /= tokens
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        probe.log(loss=total / tokens)
        if step % 10 == 0:
            model.eval()
            optimizer.eval()
            with torch.no_grad():
                probe.log(val_loss=model(**held_out).loss.item())
            optimizer.train()
            model.train()


@healthy
def summed_loss_normalised_after_accumulating(attach):
    """A growing number of micro-batches is summed, and the gradients are divided by the token count afterwards."""
    model = tiny_gpt_kit.llama()
    optimizer = tiny_gpt_kit.adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for step in range(45):
        total, tokens = 0.0, 0
        for _ in range(1 + step // 15):
            ids, mask = tiny_gpt_kit.padded(tiny_gpt_kit.documents(8))
            targets = ids.masked_fill(mask == 0, tiny_gpt_kit.IGNORE)[:, 1:]
            logits = model(input_ids=ids, attention_mask=mask).logits[:, :-1]
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
            loss.backward()
            total, tokens = total + loss.item(), tokens + int((targets != tiny_gpt_kit.IGNORE).sum())
        for parameter in model.parameters():
            parameter.grad /= tokens
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        probe.log(loss=total / tokens, tokens=tokens)


@healthy
def muon_beside_adam_with_length_curriculum(attach):
    """Two optimizers, output projections that start at zero, and sequences that lengthen as the run goes on."""
    model = tiny_gpt_kit.TinyGPT()
    for layer in [model.head, *(block.out for block in model.blocks), *(block.mlp[-1] for block in model.blocks)]:
        torch.nn.init.zeros_(layer.weight)
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    optimizers = [torch.optim.Muon(matrices, lr=0.01, weight_decay=0.0), torch.optim.Adam(others, lr=5e-3)]
    probe = attach(model, optimizers)
    for step in range(60):
        loss = tiny_gpt_kit.next_token_loss(model, tiny_gpt_kit.walks(16, 9 + 8 * (step // 20)))
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        probe.log(train_loss=loss.item())


@healthy
def schedule_free_with_weight_swaps(attach):
    """Each validation swaps the averaged weights in and out, outside any optimizer step."""
    model = tiny_gpt_kit.llama()
    optimizer = AdamWScheduleFree(model.parameters(), lr=1e-2, warmup_steps=5)
    held_out = tiny_gpt_kit.lm_batch(32)
    probe = attach(model, optimizer)
    optimizer.train()
    for step in range(1, 61):
        loss = model(**tiny_gpt_kit.lm_batch()).loss
        tiny_gpt_kit.update(loss, model, optimizer)
        probe.log(loss=loss.item())
        if step % 10 == 0:
            model.eval()
            optimizer.eval()
            with torch.no_grad():
                probe.log(eval_loss=model(**held_out).loss.item())
            model.train()
            optimizer.train()


@healthy
def layers_trained_in_turn(attach):
    """As in LISA: the embeddings and head always train, and one block at a time is unfrozen beside them."""
    model = successors_kit.pretrained_llama(20, num_hidden_layers=4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for step in range(60):
        if step % 10 == 0:
            model.model.layers.requires_grad_(False)
            random.choice(model.model.layers).requires_grad_(True)
        ids = successors_kit.token_batch(dialect=1)
        loss = model(input_ids=ids, labels=ids).loss
        norm = successors_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)


@healthy
def muon_beside_adamw_with_growing_context_on_successors(attach):
    """Speedrun habits: two optimizers, projections that start at zero, a summed loss and a growing context."""
    model = successors_kit.llama()
    for name, weight in model.named_parameters():
        if any(part in name for part in ("o_proj", "down_proj", "lm_head")):
            torch.nn.init.zeros_(weight)
    matrices = [weight for name, weight in model.named_parameters() if "_proj" in name]
    others = [weight for name, weight in model.named_parameters() if "_proj" not in name]
    optimizers = [torch.optim.Muon(matrices, lr=1e-2), torch.optim.AdamW(others, lr=1e-2, betas=(0.8, 0.95))]
    probe = attach(model, optimizers)
    for step in range(60):
        ids = successors_kit.token_batch(8, 8 * (1 + step // 20))
        logits = model(input_ids=ids[:, :-1]).logits
        loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="sum")
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        probe.log(train_loss=loss.item() / ids[:, 1:].numel())


@healthy
def schedule_free_with_evaluation_swaps_on_successors(attach):
    """The optimizer swaps in its averaged weights for every evaluation, and swaps them out again."""
    model, held_out = successors_kit.llama(tie_word_embeddings=True), successors_kit.token_batch(32)
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=1e-2, warmup_steps=5)
    probe = attach(model, optimizer)
    optimizer.train()
    for step in range(1, 71):
        ids = successors_kit.token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        successors_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item())
        if step % 10 == 0:
            model.eval()
            optimizer.eval()
            with torch.no_grad():
                probe.log(eval_loss=model(input_ids=held_out, labels=held_out).loss.item())
            model.train()
            optimizer.train()
