"""Does linear algebra on a bilinear layer's weights. See docs/spectra-mathematics.md."""

from bconv.spectra.decomposition import decompose
from bconv.spectra.dense import b_sym
from bconv.spectra.editing import keep_filters, remove_filters
from bconv.spectra.similarity import eigenvalue_similarity, form_similarity
from bconv.spectra.spectrum import Spectrum

__all__ = [
    "Spectrum",
    "b_sym",
    "decompose",
    "eigenvalue_similarity",
    "form_similarity",
    "keep_filters",
    "remove_filters",
]
