"""Ill-conditioned least-squares problems with certified answers.

The data and answers are from NIST's Statistical Reference Datasets (linear regression), after
Longley 1967, Wampler 1970 and A. Filippelli. They are in the public domain.
"""

from dataclasses import dataclass

import numpy as np
from statsmodels.datasets import longley


@dataclass(frozen=True)
class Certified:
    X: np.ndarray
    y: np.ndarray
    #: The intercept first.
    coefficients: np.ndarray
    errors: np.ndarray


def digits(values, certified):
    """The fewest correct digits, as NIST counts them: absolute where the certified value is 0."""
    gaps = np.abs(np.asarray(values) - certified) / np.where(certified == 0, 1, np.abs(certified))
    return float(-np.log10(np.maximum(gaps.max(), 1e-15)))


def _numbers(text):
    return np.array(text.split(), float)


def _powers(x, degree):
    return x[:, None] ** np.arange(1, degree + 1)


def _longley():
    data = longley.load()
    coefficients = """-3482258.63459582 15.0618722713733 -0.0358191792925910 -2.02022980381683
        -1.03322686717359 -0.0511041056535807 1829.15146461355"""
    errors = """890420.383607373 84.9149257747669 0.0334910077722432 0.488399681651699
        0.214274163161675 0.226073200069370 455.478499142212"""
    return Certified(
        data.exog.to_numpy(), data.endog.to_numpy(), _numbers(coefficients), _numbers(errors)
    )


def _wampler(noise, coefficients=(1.0,) * 6):
    """Wampler's outcomes are a polynomial, plus a multiple of one residual orthogonal to it."""
    X, coefficients = _powers(np.arange(21.0), 5), np.array(coefficients)
    half = [759, -2048, 2048, -2048, 2523, -2048, 2048, -2048, 1838, -2048]
    residual = np.array([*half, 2048, *half[::-1]])
    y = np.round(coefficients[0] + X @ coefficients[1:], 5) + noise * residual
    errors = """2152.32624678170 2363.55173469681 779.343524331583 101.475507550350
        5.64566512170752 0.112324854679312"""
    return Certified(X, y, coefficients, noise * _numbers(errors))


def _filip():
    y = """0.8116 0.9072 0.9052 0.9039 0.8053 0.8377 0.8667 0.8809 0.7975 0.8162 0.8515 0.8766
        0.8885 0.8859 0.8959 0.8913 0.8959 0.8971 0.9021 0.909 0.9139 0.9199 0.8692 0.8872 0.89
        0.891 0.8977 0.9035 0.9078 0.7675 0.7705 0.7713 0.7736 0.7775 0.7841 0.7971 0.8329 0.8641
        0.8804 0.7668 0.7633 0.7678 0.7697 0.77 0.7749 0.7796 0.7897 0.8131 0.8498 0.8741 0.8061
        0.846 0.8751 0.8856 0.8919 0.8934 0.894 0.8957 0.9047 0.9129 0.9209 0.9219 0.7739 0.7681
        0.7665 0.7703 0.7702 0.7761 0.7809 0.7961 0.8253 0.8602 0.8809 0.8301 0.8664 0.8834 0.8898
        0.8964 0.8963 0.9074 0.9119 0.9228"""
    negated_x = """6.860120914 4.324130045 4.358625055 4.358426747 6.955852379 6.661145254
        6.355462942 6.118102026 7.115148017 6.815308569 6.519993057 6.204119983 5.853871964
        6.109523091 5.79832982 5.482672118 5.171791386 4.851705903 4.517126416 4.143573228
        3.709075441 3.499489089 6.300769497 5.953504836 5.642065153 5.031376979 4.680685696
        4.329846955 3.928486195 8.56735134 8.363211311 8.107682739 7.823908741 7.522878745
        7.218819279 6.920818754 6.628932138 6.323946875 5.991399828 8.781464495 8.663140179
        8.473531488 8.247337057 7.971428747 7.676129393 7.352812702 7.072065318 6.774174009
        6.478861916 6.159517513 6.835647144 6.53165267 6.224098421 5.910094889 5.598599459
        5.290645224 4.974284616 4.64454848 4.290560426 3.885055584 3.408378962 3.13200249
        8.726767166 8.66695597 8.511026475 8.165388579 7.886056648 7.588043762 7.283412422
        6.995678626 6.691862621 6.392544977 6.067374056 6.684029655 6.378719832 6.065855188
        5.752272167 5.132414673 4.811352704 4.098269308 3.66174277 3.2644011"""
    coefficients = """-1467.48961422980 -2772.17959193342 -2316.37108160893 -1127.97394098372
        -354.478233703349 -75.1242017393757 -10.8753180355343 -1.06221498588947
        -0.0670191154593408 -0.00246781078275479 -0.0000402962525080404"""
    errors = """298.084530995537 559.779865474950 466.477572127796 227.204274477751
        71.6478660875927 15.2897178747400 2.23691159816033 0.221624321934227 0.0142363763154724
        0.000535617408889821 0.00000896632837373868"""
    X = _powers(-_numbers(negated_x), 10)
    return Certified(X, _numbers(y), _numbers(coefficients), _numbers(errors))


def _pontius():
    y = """.11019 .21956 .32949 .43899 .54803 .65694 .76562 .87487 .98292 1.09146 1.20001 1.30822
        1.41599 1.52399 1.63194 1.73947 1.84646 1.95392 2.06128 2.16844 .11052 .22018 .32939
        .43886 .54798 .65739 .76596 .87474 .98300 1.09150 1.20004 1.30818 1.41613 1.52408 1.63159
        1.73965 1.84696 1.95445 2.06177 2.16829"""
    coefficients = "0.673565789473684e-3 0.732059160401003e-6 -0.316081871345029e-14"
    errors = "0.107938612033077e-3 0.157817399981659e-9 0.486652849992036e-16"
    X = _powers(np.tile(150_000.0 * np.arange(1, 21), 2), 2)
    return Certified(X, _numbers(y), _numbers(coefficients), _numbers(errors))


PROBLEMS = {
    "Longley": _longley(),
    "Pontius": _pontius(),
    "Wampler1": _wampler(0),
    "Wampler2": _wampler(0, 0.1 ** np.arange(6)),
    "Wampler3": _wampler(1),
    "Wampler4": _wampler(100),
    "Wampler5": _wampler(10_000),
    "Filip": _filip(),
}
