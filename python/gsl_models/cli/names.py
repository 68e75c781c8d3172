"""The names that `--help` lists. Asking the registries would import torch, which takes seconds,
so they are repeated here, and tests/own_data/test_help.py holds the two equal."""

DATASETS = (
    "Cora CiteSeer PubMed CoraFull 20News MRD Wine Cancer Digits PROTEINS DD NCI1 NCI109 COLLAB "
    "Mutagenicity MUTAG"
)
NODE_MODELS = "dgsln dgsln-fast gcn idgl idgl-anchor knn-gcn topk"
COMMON_SETTINGS = (
    "preset hidden dropout epochs patience monitor lr weight_decay batch_size task scaling "
    "delete_edges add_edges anneal"
)
SETTINGS = {
    "topk": (
        "k scale reselect steps teleport gate input_dropout node_dropout consistency warmup recall"
    ),
    "dgsln dgsln-fast dgsln-g dgsln-g-fast dgsln-h dgsln-h-fast": (
        "layers ratio norm residual readout agreement sharpness pooling conv k score projection "
        "share_weight scale sample sparsifier ties fusion gate fixed_graph initial_k smoothness "
        "barrier frobenius divergence reduction symmetric context hops recall"
    ),
    "idgl idgl-anchor": (
        "text_dropout max_tokens sigmoid k feature_dropout skip update smoothness barrier "
        "frobenius epsilon heads tolerance iterations stopping iteration_dropout warmup top_k "
        "anchors recall"
    ),
    "gcn": "layers norm residual readout agreement sharpness",
    "knn-gcn": "text_dropout max_tokens sigmoid k feature_dropout recall",
    "bilstm": "text_dropout max_tokens sigmoid",
    "hgp-sl": "layers ratio sparsifier k",
    "sagpool-g sagpool-h": "layers ratio pooling",
}
"""For each family of models, the settings that it has beside the common ones."""
MODELS = " ".join(SETTINGS)
