# Written by tools/fit_polynomials.py. Change that, not this.

from xentops.kernels.simd.vec cimport Vec, real


cdef inline Vec exp_series(Vec x) noexcept nogil:
    """(exp(x) - 1 - x) / x**2"""
    cdef Vec p, q, x2
    if sizeof(real) == 4:  # error 0.074 up to 0.347
        p = Vec(0.0013814456760883331)
        p = p * x + 0.0083687799051404
        p = p * x + 0.04166839271783829
        p = p * x + 0.1666651964187622
        p = p * x + 0.4999999403953552
        return p
    else:  # error 0.088 up to 0.347
        x2 = x * x
        p = Vec(2.763037748084133e-07)
        p = p * x2 + 2.4801492765728746e-05
        p = p * x2 + 0.0013888888943920153
        p = p * x2 + 0.0416666666665292
        p = p * x2 + 0.5000000000000011
        q = Vec(2.500004362594217e-08)
        q = q * x2 + 2.7557587084982003e-06
        q = q * x2 + 0.00019841269505062708
        q = q * x2 + 0.008333333333495483
        q = q * x2 + 0.1666666666666641
        return q * x + p


cdef inline Vec short_exp_series(Vec x) noexcept nogil:
    """(exp(x) - 1 - x) / x**2"""
    cdef Vec p, q, x2
    if sizeof(real) == 4:  # error 0.43 up to 0.0434
        p = Vec(0.1666685938835144)
        p = p * x + 0.5000646114349365
        return p
    else:  # error 0.026 up to 0.0434
        x2 = x * x
        p = Vec(0.00138897822745972)
        p = p * x2 + 0.04166666656972574
        p = p * x2 + 0.5000000000000298
        q = Vec(0.00019840567982792163)
        q = q * x2 + 0.008333333371160004
        q = q * x2 + 0.16666666666663715
        return q * x + p


cdef inline Vec log_series(Vec x) noexcept nogil:
    """(2 atanh(s) / s - 2) / x with x = s**2"""
    cdef Vec p, q, x2
    if sizeof(real) == 4:  # error 0.014 up to 0.0295
        p = Vec(0.29871460795402527)
        p = p * x + 0.3997756838798523
        p = p * x + 0.6666677594184875
        return p
    else:  # error 0.011 up to 0.0295
        x2 = x * x
        p = Vec(0.14798273034068427)
        p = p * x2 + 0.18183572402344775
        p = p * x2 + 0.2857142874369247
        p = p * x2 + 0.6666666666666735
        q = Vec(0.15313830827597572)
        q = q * x2 + 0.22222198428193188
        q = q * x2 + 0.39999999999409336
        return q * x + p


cdef inline Vec wide_log_series(Vec x) noexcept nogil:
    """(2 atanh(s) / s - 2) / x with x = s**2"""
    cdef Vec p, q, x2
    if sizeof(real) == 4:  # error 0.077 up to 0.111
        p = Vec(0.280294269323349)
        p = p * x + 0.2799821197986603
        p = p * x + 0.4002175033092499
        p = p * x + 0.6666641235351562
        return p
    else:  # error 0.012 up to 0.111
        x2 = x * x
        p = Vec(0.08341163715036959)
        p = p * x2 + 0.13301010040199704
        p = p * x2 + 0.18181744088096854
        p = p * x2 + 0.28571428547956795
        p = p * x2 + 0.6666666666666631
        q = Vec(0.1701674298423349)
        q = q * x2 + 0.12105822854616494
        q = q * x2 + 0.15386556843038932
        q = q * x2 + 0.22222223964380086
        q = q * x2 + 0.40000000000156216
        return q * x + p


cdef inline Vec power_series(Vec x) noexcept nogil:
    """(log_series(x) - 2 / 3) / x"""
    cdef Vec p, q, x2
    if sizeof(real) == 4:  # error 0.00014 up to 0.0295
        p = Vec(0.2341976910829544)
        p = p * x + 0.2854708731174469
        p = p * x + 0.40000152587890625
        return p
    else:  # error 0.0001 up to 0.0295
        x2 = x * x
        p = Vec(0.13197863644627886)
        p = p * x2 + 0.15386764035664344
        p = p * x2 + 0.22222222521472912
        p = p * x2 + 0.4000000000000227
        q = Vec(0.132566568448643)
        q = q * x2 + 0.18181784226358733
        q = q * x2 + 0.28571428570091245
        return q * x + p


cdef inline Vec erf_series(Vec x) noexcept nogil:
    """log(erfc(x)) / x + 1"""
    cdef Vec p, q, x2
    if sizeof(real) == 4:  # error 0.66 up to 4
        x2 = x * x
        p = Vec(0.0003762044361792505)
        p = p * x2 - 0.00022313083172775805
        p = p * x2 - 0.10281725972890854
        p = p * x2 - 0.1283792108297348
        q = Vec(-4.011809141957201e-05)
        q = q * x2 - 0.001238160883076489
        q = q * x2 + 0.01933230832219124
        q = q * x2 - 0.6366162300109863
        return q * x + p
    else:  # error 0.64 up to 6
        x2 = x * x
        p = Vec(-1.1824051928563323e-14)
        p = p * x2 - 8.739380463675465e-12
        p = p * x2 - 6.827640024679906e-10
        p = p * x2 - 7.824410404341945e-09
        p = p * x2 + 1.7371987467977495e-07
        p = p * x2 + 2.4285007158314936e-06
        p = p * x2 - 2.7976233040816743e-06
        p = p * x2 - 6.429089214764513e-05
        p = p * x2 + 0.0005901466696146767
        p = p * x2 + 0.0002091952243057309
        p = p * x2 - 0.10277260330009913
        p = p * x2 - 0.1283791670955125
        q = Vec(4.764623269456744e-13)
        q = q * x2 + 9.56933082005049e-11
        q = q * x2 + 3.162750230796997e-09
        q = q * x2 - 8.22988920105142e-09
        q = q * x2 - 8.529331855249372e-07
        q = q * x2 - 3.5629829409174836e-06
        q = q * x2 + 2.9324957858728335e-05
        q = q * x2 - 2.5954793210201277e-05
        q = q * x2 - 0.001696210494420067
        q = q * x2 + 0.01912844696370717
        q = q * x2 - 0.6366197723676105
        return q * x + p
