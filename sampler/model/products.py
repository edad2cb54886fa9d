"""The shapes of the matrix products that a model runs, which are what tuning works on."""

from sampler_kernels.tiles import Product
from sampler_specs.spec import ModelSpec


def layer_products(spec: ModelSpec, fp8: bool = False) -> list[Product]:
    hidden, dim = spec.hidden_size, spec.head_dim
    mlps = [(spec.expert_size, spec.num_experts, spec.top_k, fp8)] if spec.moe_layers else []
    if spec.shared_size:
        mlps.append((spec.shared_size, 1, 1, False))
    if len(spec.moe_layers) < spec.layers:
        mlps.append((spec.dense_size, 1, 1, False))
    products = [
        Product((spec.heads + 2 * spec.kv_heads) * dim, hidden),
        Product(hidden, spec.heads * dim),
    ]
    for inner, experts, top_k, narrow in mlps:
        products.append(Product(inner, hidden, True, experts, top_k, narrow))
        products.append(Product(hidden, inner, False, experts, top_k, narrow))
    return list(dict.fromkeys(products))


def head_product(spec: ModelSpec) -> Product:
    return Product(spec.vocab_size, spec.hidden_size)
