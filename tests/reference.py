"""Codistillation from its equations, in one process, on transformers' models with padded batches.

It shares no maths with the package: only the starting weights and the rows come from there.
"""

import copy

import torch
import torch.nn.functional as F
import transformers
from families import inputs

from codistill.checkpoint.names import to_transformers


def transformers_model(config, weights):
    values = {"pad_token_id": 0} | config.to_json()
    if config.model_type == "modernbert":
        values |= dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"])
    kind = getattr(transformers, config.architecture)
    model = kind(kind.config_class(**values))
    missing, unexpected = model.load_state_dict(to_transformers(weights, config), strict=False)
    assert not unexpected
    assert set(missing) <= set(model.all_tied_weights_keys)
    return model.eval()


def predict(model, rows):
    """`(logits, labels)` for each head."""
    labels, pairs = (torch.tensor(array).long() for array in rows[3:])
    masked, out = labels >= 0, model(**inputs(model, rows))
    if "logits" in out:
        return [(out.logits[masked], labels[masked])]
    return [(out.prediction_logits[masked], labels[masked]), (out.seq_relationship_logits, pairs)]


def divergence(logits, peers, temperature=1.0, reverse=False):
    own = (logits / temperature).softmax(-1)
    target = torch.stack([(peer / temperature).softmax(-1) for peer in peers]).mean(0).detach()
    p, q = (own, target) if reverse else (target, own)
    return temperature**2 * (p * (p / q).log()).sum(-1).mean()


def top_k_divergence(logits, peers, temperature, k):
    def lumped(values, top):
        kept = (values / temperature).softmax(-1).gather(-1, top)
        return torch.cat((kept, 1 - kept.sum(-1, keepdim=True)), -1)

    total = 0
    for peer in peers:
        top = peer.topk(k).indices
        p, q = lumped(peer.detach(), top), lumped(logits, top)
        total = total + temperature**2 * (p * (p / q).log()).sum(-1).mean()
    return total / len(peers)


def as_sent(model, weight_format):
    """A copy with its matrices rounded as they are on the wire."""
    model = copy.deepcopy(model)
    for weight in (weight.data for weight in model.parameters() if weight.ndim > 1):
        if weight_format == "bf16":
            weight.copy_(weight.bfloat16())
        elif weight_format == "int8":
            unit = weight.abs().amax(1, keepdim=True) / 127
            weight.copy_((weight / unit).round() * unit)
    return model


class DiLoCo:
    def __init__(self, models, lr, momentum):
        self.models, self.shared = models, copy.deepcopy(models[0])
        self.sgd = torch.optim.SGD(self.shared.parameters(), lr, momentum, nesterov=True)
        self.scatter()

    def scatter(self):
        for model in self.models:
            for weight, shared in zip(model.parameters(), self.shared.parameters(), strict=True):
                weight.data.copy_(shared)

    def step(self):
        every = (model.parameters() for model in (self.shared, *self.models))
        for shared, *weights in zip(*every, strict=True):
            shared.grad = (shared - torch.stack(weights).mean(0)).detach()
        self.sgd.step()
        self.scatter()


class Optimizer:
    """FusedLAMB, or AdamW, after clipping the global norm to 1.

    With `bert`, LAMB has a ratio for every tensor, and Adam clips each and corrects no bias.
    """

    def __init__(self, model, lamb, decay=0.01, bert=False):
        self.named = list(model.named_parameters())
        self.moments = {name: (0.0, 0.0) for name, _ in self.named}
        self.lamb, self.decay, self.bert, self.t = lamb, decay, bert, 0

    @torch.no_grad()
    def step(self, rate):
        self.t += 1
        norm = sum(weight.grad.square().sum() for _, weight in self.named).sqrt()
        for name, weight in self.named:
            bert_adam = self.bert and not self.lamb
            g = weight.grad / max(1.0, weight.grad.norm() if bert_adam else norm)
            m, v = self.moments[name]
            m, v = self.moments[name] = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            decay = 0 if "bias" in name or "norm" in name.lower() else self.decay
            if not bert_adam:
                m, v = m / (1 - 0.9**self.t), v / (1 - 0.999**self.t)
            u = m / (v.sqrt() + (1e-6 if self.lamb or self.bert else 1e-8)) + decay * weight
            trusted = self.lamb and (decay or self.bert) and weight.norm() > 0 and u.norm() > 0
            weight -= rate * (weight.norm() / u.norm() if trusted else 1) * u
            weight.grad = None


def learning_rate(options, step):
    x, w = step / options.max_steps, options.warmup_proportion
    decay = (1 - x) ** 0.5 if options.optimizer == "lamb" else (1 - x) / (1 - w)
    return options.learning_rate * (x / w if x < w else decay)


def peer_loss(heads, peers, options):
    total, temperature = 0, options.distillation_temperature
    compact = options.logit_payload == "topk"
    reverse = options.distillation_loss == "kl_divergence"
    for head in range(min(map(len, (heads, *peers)))):
        logits, targets = heads[head][0], [peer[head][0] for peer in peers]
        if compact and head == 0:
            total += top_k_divergence(logits, targets, temperature, options.logit_payload_size)
        else:
            total += divergence(logits, targets, temperature, reverse)
    return total


def teacher_loss(heads, teacher, rows, options):
    reverse = options.teacher_loss == "kl_divergence"
    return options.teacher_weight * sum(
        divergence(logits, [target], options.teacher_temperature, reverse)
        for (logits, _), (target, _) in zip(heads, predict(teacher, rows), strict=False)
    )


def last_states(model, rows):
    """What the decoder reads, at the masked tokens."""
    seen = []
    hook = model.get_output_embeddings().register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    predict(model, rows)
    hook.remove()
    return seen[0][torch.tensor(rows.labels >= 0)]


def codistil(models, batch_of, options, teacher=None):
    """Train `models` in place, on `batch_of(stream, step)`. Returns each team's losses."""
    mode, burnin = options.online_distillation, options.burnin_steps
    outer = options.diloco_steps and DiLoCo(models, options.diloco_lr, options.diloco_momentum)
    for model in models if options.hidden_weight else ():
        widths = teacher.config.hidden_size, model.config.hidden_size
        model.projection = torch.nn.Parameter(torch.eye(*widths).double())
    optimizers = [Optimizer(model, options.optimizer == "lamb") for model in models]
    losses, landings, stale = [[] for _ in models], {}, None
    for step in range(options.max_steps):
        distilling = mode != "none" and step >= burnin
        if distilling and (mode == "logit" or (step - burnin) % options.distillation_steps == 0):
            sent = [as_sent(model, options.swap_precision) for model in models]
            landings[step + (options.swap_delay or 0)] = sent
        stale = landings.get(step, stale)
        if outer and step and step % options.diloco_steps == 0:
            outer.step()
            stale = copy.deepcopy(models) if distilling and mode == "logit" else stale
        for team, model in enumerate(models):
            rows = batch_of("all" if distilling and mode == "logit" else team, step)
            heads = predict(model, rows)
            loss = options.task_weight * sum(F.cross_entropy(*head) for head in heads)
            if teacher:
                loss = loss + teacher_loss(heads, teacher, rows, options)
            if options.hidden_weight:
                states = last_states(model, rows) @ model.projection.T
                error = F.mse_loss(states, last_states(teacher, rows).detach())
                loss = loss + options.hidden_weight * error
            if stale:
                others = stale[team + 1 :] + stale[:team]
                others = others[:1] if options.topology == "ring" else others
                peers = [predict(peer, rows) for peer in others]
                loss = loss + options.distillation_weight * peer_loss(heads, peers, options)
            loss.backward()
            optimizers[team].step(learning_rate(options, step))
            losses[team].append(loss.item())
    return losses
