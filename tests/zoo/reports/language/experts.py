"""Public reports whose cause lay in the routing of a mixture of experts."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import Trainer
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from zoo_reports import report

from reports.kits import actor_critic_kit, counting_kit, successors_kit, tiny_gpt_kit, walks_kit


@report(
    "https://github.com/jingyaogong/minimind/issues/858",
    cause="A single chosen expert's weight is normalized to one, so only the balance loss ever reaches the router.",
    named_by="softmax_misapplied",
)
def top_one_weight_normalized_away(attach, faulty):
    model = walks_kit.llama()
    for layer in model.model.layers:
        layer.mlp = walks_kit.TopOneExperts(renormalize=faulty)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = walks_kit.walks(16, 16)
        logits_loss = model(input_ids=ids, labels=ids).loss
        aux_loss = 5e-4 * sum(layer.mlp.aux_loss for layer in model.model.layers)
        loss = logits_loss + aux_loss
        walks_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), logits_loss=logits_loss.item(), aux_loss=aux_loss.item())


@report(
    "https://github.com/huggingface/transformers/issues/45120",
    cause="Routers hand probabilities to a balance loss that takes a softmax again, which leaves it nearly flat.",
    named_by="softmax_misapplied",
)
def balance_loss_takes_softmax_twice(attach, faulty):
    class BalancingTrainer(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs, output_router_logits=True)
            real = inputs["attention_mask"].flatten().bool()
            recorded = [logits.softmax(-1) if faulty else logits for logits in outputs.router_logits]
            loss = outputs.loss + 0.1 * sum(walks_kit.balance_loss(layer[real], top_k=2) for layer in recorded)
            return (loss, outputs) if return_outputs else loss

    model = walks_kit.mixtral(num_local_experts=8, router_aux_loss_coef=0.0)
    walks_kit.run_trainer(attach, model, walks_kit.sentence_dataset(), kind=BalancingTrainer)


@report(
    "https://github.com/huggingface/transformers/issues/31464",
    cause="The balance loss pools the routers of all layers, so one layer's imbalance hides behind another's.",
)
def balance_loss_pooled_over_layers(attach, faulty):
    model = walks_kit.mixtral(num_hidden_layers=4, router_aux_loss_coef=0.0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(50):
        ids = walks_kit.walks(12, 16)
        outputs = model(input_ids=ids, labels=ids, output_router_logits=True)
        layers = [torch.cat(outputs.router_logits)] if faulty else outputs.router_logits
        aux_loss = torch.stack([walks_kit.balance_loss(logits, top_k=2) for logits in layers]).mean()
        loss = outputs.loss + 0.1 * aux_loss
        walks_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), aux_loss=aux_loss.item())


@report(
    "https://github.com/huggingface/transformers/issues/28093",
    cause="The balancing loss is built from the top-k weights without the expert axis, so it is a constant.",
    named_by="term_constant",
)
def balance_loss_is_a_constant(attach, faulty):
    def without_expert_axis(router_logits):
        top = router_logits.topk(counting_kit.TOP_K)
        chosen = F.one_hot(top.indices, counting_kit.EXPERTS).amax(1).float()
        return counting_kit.EXPERTS**2 * (chosen.mean(-1) * top.values.softmax(-1).mean(-1)).mean()

    per_layer = without_expert_axis if faulty else counting_kit.balance_loss
    counting_kit.train_with_balance(attach, lambda layers: torch.stack([per_layer(logits) for logits in layers]).mean())


@report(
    "https://github.com/huggingface/transformers/issues/28255",
    cause="The balancing loss pools all layers, so an expert overloaded in one layer cancels its idleness in another.",
)
def balance_loss_pools_the_layers(attach, faulty):
    def balance(layers):
        pools = [torch.cat(layers)] if faulty else layers
        return torch.stack([counting_kit.balance_loss(logits) for logits in pools]).mean()

    counting_kit.train_with_balance(attach, balance)


@report(
    "https://github.com/NVIDIA-NeMo/Automodel/issues/1408",
    cause="The tensor that carries the balancing loss into the graph is thrown away, so the loss reaches no router.",
)
def balance_loss_carrier_discarded(attach, faulty):
    model, aux_losses = counting_kit.mixtral(), {}

    def add_balance(gate, inputs, output):
        logits, weights, indices = output
        aux_losses[gate] = counting_kit.balance_loss(logits)
        carrying = counting_kit.CarryLoss.apply(weights, 0.025 * aux_losses[gate])
        return logits, weights if faulty else carrying, indices

    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(add_balance)
    optimizer = counting_kit.adamw(model)
    probe = attach(model, optimizer)
    for _ in range(60):
        loss = model(**counting_kit.text_batch(shortest=12, longest=12)).loss
        aux_loss = torch.stack(list(aux_losses.values())).mean()
        probe.log(loss=loss.item(), aux_loss=aux_loss.item(), grad_norm=counting_kit.update(model, optimizer, loss))


@report(
    "https://github.com/NVIDIA-NeMo/Automodel/pull/1412",
    cause="The tensor that carries the balancing loss into the graph is discarded, so that loss gives no gradient.",
)
def balancing_loss_never_attached(attach, faulty):
    class Layer(tiny_gpt_kit.Mixture):
        def route(self, logits):
            probabilities = logits.softmax(-1)
            weights, picks = probabilities.topk(tiny_gpt_kit.TOP_K)
            aux_loss = tiny_gpt_kit.EXPERTS * (tiny_gpt_kit.load_of(picks) * probabilities.mean(0)).sum()
            self.aux_loss = aux_loss.item()
            carrier = tiny_gpt_kit.CarryAuxLoss.apply(weights, 0.02 * aux_loss)
            return weights if faulty else carrier, picks

    model = tiny_gpt_kit.TinyGPT(Layer)
    optimizer = tiny_gpt_kit.adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(70):
        loss = tiny_gpt_kit.next_token_loss(model, tiny_gpt_kit.walks(16, 17))
        norm = tiny_gpt_kit.update(loss, model, optimizer)
        probe.log(loss=loss.item(), grad_norm=norm, aux_loss=sum(block.mlp.aux_loss for block in model.blocks) / 2)


@report(
    "https://github.com/mindspore-ai/hyper-parallel/issues/752",
    cause="The balancing loss broadcasts expert loads against top-k slot scores, so it does not depend on the loads.",
    named_by="term_constant",
)
def balancing_loss_blind_to_load(attach, faulty):
    class Layer(tiny_gpt_kit.Mixture):
        def route(self, logits):
            weights, picks = logits.softmax(-1).topk(tiny_gpt_kit.TOP_K)
            shares = weights / weights.sum(-1, keepdim=True)
            if faulty:
                products = tiny_gpt_kit.load_of(picks)[:, None] * shares.mean(0)
            else:
                mass = torch.zeros(tiny_gpt_kit.EXPERTS).index_add(0, picks.flatten(), shares.flatten()) / len(picks)
                products = tiny_gpt_kit.load_of(picks) * mass
            self.aux_loss = tiny_gpt_kit.EXPERTS * products.sum()
            return weights, picks

    model = tiny_gpt_kit.TinyGPT(Layer)
    optimizer = tiny_gpt_kit.adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(70):
        loss = tiny_gpt_kit.next_token_loss(model, tiny_gpt_kit.walks(16, 17))
        aux_loss = sum(block.mlp.aux_loss for block in model.blocks) / 2
        norm = tiny_gpt_kit.update(loss + 0.05 * aux_loss, model, optimizer)
        probe.log(loss=loss.item(), grad_norm=norm, aux_loss=aux_loss.item())


@report(
    "https://github.com/PaddlePaddle/PaddleFleet/pull/329",
    cause="The balancing bias, meant only for choosing experts, is also included in the weights of their outputs.",
)
def selection_bias_leaks_into_weights(attach, faulty):
    class Layer(tiny_gpt_kit.Mixture):
        def __init__(self, width):
            super().__init__(width)
            self.register_buffer("correction", torch.zeros(tiny_gpt_kit.EXPERTS))

        def route(self, logits):
            scores = logits.sigmoid()
            corrected, picks = (scores + self.correction).topk(tiny_gpt_kit.TOP_K)
            weights = corrected if faulty else scores.gather(1, picks)
            self.load = tiny_gpt_kit.load_of(picks)
            return weights / weights.sum(-1, keepdim=True), picks

    model = tiny_gpt_kit.TinyGPT(Layer)
    optimizer = tiny_gpt_kit.adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(70):
        loss = tiny_gpt_kit.next_token_loss(model, tiny_gpt_kit.walks(16, 17))
        norm = tiny_gpt_kit.update(loss, model, optimizer)
        for block in model.blocks:
            block.mlp.correction += 0.01 * torch.sign(1 / tiny_gpt_kit.EXPERTS - block.mlp.load)
        probe.log(loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/davidmrau/mixture-of-experts/issues/27",
    cause="With one expert for each token the softmax is taken over the single kept logit, "
    "so the gate weight is always one and the router's gradient is zero.",
    named_by="no_gradient",
)
def softmax_over_one_logit(attach, faulty):
    def route(block, logits):
        best, chosen = logits.topk(1)
        weight = best.softmax(-1) if faulty else logits.softmax(-1).gather(1, chosen)
        return torch.zeros_like(logits).scatter(1, chosen, weight)

    model, _ = successors_kit.sparse_llama(route)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = successors_kit.token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        successors_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item())


@report(
    "https://github.com/AI-Hypercomputer/maxtext/issues/2494",
    cause="The routing bias is declared as a learnable weight but only feeds top-k, so it gets no gradient "
    "and nothing updates it to balance the experts.",
    named_by="no_gradient",
)
def routing_bias_never_updated(attach, faulty):
    def route(block, logits):
        scores = logits.sigmoid()
        mask = successors_kit.top_mask(scores + block.routing_bias, 2)
        block.load = mask.mean(0)
        return scores * mask / (scores * mask).sum(1, keepdim=True)

    model, blocks = successors_kit.sparse_llama(route, count=8)
    for block in blocks:
        block.routing_bias = nn.Parameter(torch.zeros(8))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = successors_kit.token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        norm = successors_kit.update(model, optimizer, loss)
        if not faulty:
            with torch.no_grad():
                for block in blocks:
                    block.routing_bias += 0.01 * (block.load.mean() - block.load).sign()
        probe.log(loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/NVIDIA/Megatron-LM/issues/1617",
    cause="The balancing loss counts tokens in a routing map that was padded to capacity, "
    "so every expert looks equally loaded and the loss is always one.",
    named_by="term_constant",
)
def balance_loss_counts_padded_slots(attach, faulty):
    def route(block, logits):
        scores = logits.softmax(-1)
        tokens, experts = scores.shape
        wanted = successors_kit.top_mask(scores, 2)
        slots = successors_kit.top_mask((scores * wanted).T, int(1.25 * 2 * tokens / experts)).T
        counts = (slots if faulty else wanted).sum(0)
        block.balance = experts * (counts / counts.sum() * scores.mean(0)).sum()
        block.load = wanted.mean(0)
        return scores * wanted * slots

    model, blocks = successors_kit.sparse_llama(route, count=8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = successors_kit.token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        balance = torch.stack([block.balance for block in blocks]).mean()
        norm = successors_kit.update(model, optimizer, loss + 0.05 * balance)
        probe.log(lm_loss=loss.item(), seq_load_balancing_loss=balance.item(), grad_norm=norm)


@report(
    "https://github.com/hpcaitech/ColossalAI/pull/1633",
    cause="The auxiliary loss is recorded inside an activation checkpoint, where it has no graph, so it is added to "
    "the loss but cannot be backpropagated.",
    named_by="term_without_gradient",
)
def auxiliary_loss_recorded_inside_checkpoint(attach, faulty):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.moe = actor_critic_kit.Experts()

        def compute(self, states):
            return self.moe(states), self.moe.aux_loss

        def forward(self, states):
            output, returned = checkpoint(self.compute, states, use_reentrant=True)
            self.aux_loss = self.moe.aux_loss.detach() if faulty else returned
            return output

    model = actor_critic_kit.llama_with(Checkpointed)
    optimizer = actor_critic_kit.adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = actor_critic_kit.token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        auxiliary = sum(layer.mlp.aux_loss for layer in model.model.layers)
        loss = loss + 0.01 * auxiliary
        actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), aux_loss=auxiliary.item())


@report(
    "https://github.com/paiml/aprender/pull/2162",
    cause="The balancing loss averages router probabilities over the selected experts only, not the full softmax.",
)
def balancing_loss_over_selected_experts_only(attach, faulty):
    model = actor_critic_kit.mixtral(num_local_experts=8, intermediate_size=32)
    optimizer = actor_critic_kit.adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = actor_critic_kit.token_batch()
        output = model(input_ids=ids, output_router_logits=True)
        auxiliary = 0
        for logits in output.router_logits:
            probabilities = logits.softmax(-1)
            weights, picked = probabilities.topk(2)
            if faulty:
                probabilities = torch.zeros_like(probabilities).scatter(1, picked, weights)
            auxiliary = auxiliary + actor_critic_kit.balance_loss(probabilities, picked) / 2
        loss = F.cross_entropy(output.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()) + 0.01 * auxiliary
        actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), load_balance_loss=auxiliary.item())


@report(
    "https://github.com/jingyaogong/minimind/issues/140",
    cause="The gate computes its load-balancing loss, but the training loop never adds it to the loss.",
)
def auxiliary_loss_never_added(attach, faulty):
    model = actor_critic_kit.llama_with(actor_critic_kit.Experts)
    optimizer = actor_critic_kit.adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(70):
        ids = actor_critic_kit.token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        if not faulty:
            loss = loss + 0.01 * sum(layer.mlp.aux_loss for layer in model.model.layers)
        actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), lr=optimizer.param_groups[0]["lr"])


@report(
    "https://github.com/NVIDIA/Megatron-LM/issues/1984",
    cause="The routing loss counts every token, so in post-training the padding is balanced along with the text.",
)
def routing_loss_counts_padding(attach, faulty):
    model = actor_critic_kit.mixtral()
    optimizer = actor_critic_kit.adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        batch = actor_critic_kit.collate(
            [{"input_ids": actor_critic_kit.document(3, 12)} for _ in range(11)]
            + [{"input_ids": actor_critic_kit.document(24, 32)}]
        )
        labels = batch.pop("labels")
        output = model(**batch, output_router_logits=True)
        routing = load_balancing_loss_func(output.router_logits, 4, 2, None if faulty else batch["attention_mask"])
        loss = F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        norm = actor_critic_kit.update(model, optimizer, loss + 0.01 * routing)
        probe.log(lm_loss=loss.item(), load_balancing_loss=routing.item(), grad_norm=norm)


@report(
    "https://github.com/KellerJordan/Muon/issues/65",
    cause="The grouped expert kernel is forward-only, so the routed experts get no gradient and the model learns "
    "through the shared expert and attention alone.",
    named_by="audit_slope",
)
def grouped_expert_kernel_is_forward_only(attach, faulty):
    class TokenRouted(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_proj_w = nn.Parameter(0.02 * torch.randn(4, 32, 32))
            self.up_proj_w = nn.Parameter(0.02 * torch.randn(4, 32, 32))
            self.down_proj_w = nn.Parameter(0.01 * torch.randn(4, 32, 32))
            self.shared = nn.Sequential(nn.Linear(32, 32, bias=False), nn.SiLU(), nn.Linear(32, 32, bias=False))

        def forward(self, states):
            with torch.set_grad_enabled(torch.is_grad_enabled() and not faulty):
                routed = torch.zeros_like(states)
                for number in range(4):
                    mine = self.routes == number
                    hidden = F.silu(states[mine] @ self.gate_proj_w[number]) * (states[mine] @ self.up_proj_w[number])
                    routed[mine] = hidden @ self.down_proj_w[number]
            return routed + self.shared(states)

    def route(_, inputs):
        for layer in model.model.layers:
            layer.mlp.routes = inputs[0] % 4

    model = actor_critic_kit.llama_with(TokenRouted)
    model.model.embed_tokens.register_forward_pre_hook(route)
    optimizer = actor_critic_kit.adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = actor_critic_kit.token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        norm = actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)
