"""The shapes of the matrix products that a model runs, which are what tuning works on."""

from sampler.model.spec import ModelSpec
from sampler_kernels.tiles import Product


def layer_products(spec: ModelSpec) -> list[Product]:
    hidden, dim = spec.hidden_size, spec.head_dim
    mlps = [(spec.expert_size, spec.num_experts, spec.top_k)] if spec.moe_layers else []
    if spec.shared_size:
        mlps.append((spec.shared_size, 1, 1))
    if len(spec.moe_layers) < spec.layers:
        mlps.append((spec.dense_size, 1, 1))
    products = [
        Product((spec.heads + 2 * spec.kv_heads) * dim, hidden),
        Product(hidden, spec.heads * dim),
    ]
    for inner, experts, top_k in mlps:
        products.append(Product(inner, hidden, True, experts, top_k))
        products.append(Product(hidden, inner, False, experts, top_k))
    return list(dict.fromkeys(products))


def head_product(spec: ModelSpec) -> Product:
    return Product(spec.vocab_size, spec.hidden_size)
