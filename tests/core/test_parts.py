from unalike.core.parts import BODY, HEAD, last_layers, under


def test_parts_that_are_written_alike_are_equal_so_that_their_phases_stack():
    def part(submodule, count):
        return (under(submodule) & BODY | last_layers(count)) - HEAD

    assert part("own", 2) == part("own", 2)
    assert part("other", 2) != part("own", 2) != part("own", 1)
