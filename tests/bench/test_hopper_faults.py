from bench.hopper_faults import faults

DESCRIPTOR = ["UMOV UR6, 0x10", "UMOV UR7, 0x20"]
PRODUCT = "HGMMA.64x64x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0"


def listing(*lines):
    return "\n".join(f"/*{16 * i:04x}*/ {line} ;" for i, line in enumerate([*lines, "EXIT"]))


def loop(running):
    """Each turn loads the left operand, multiplies, and waits until so many groups still run."""
    turn = "LDSM.16.M88.4 R4, [R2]", PRODUCT, f"WARPGROUP.DEPBAR.LE gsb0, {running:#x}"
    return listing(*DESCRIPTOR, *turn, "@P0 BRA 0x20")


def test_an_operand_that_the_next_turn_overwrites_is_found():
    (fault,) = faults(loop(1))
    assert "still reads what LDSM.16.M88.4 R4" in fault
    assert faults(loop(0)) == []


def test_a_descriptor_that_one_path_leaves_unset_is_found():
    (fault,) = faults(listing(DESCRIPTOR[0], "@P0 BRA 0x30", DESCRIPTOR[1], PRODUCT))
    assert "reads UR7, which nothing has set" in fault
