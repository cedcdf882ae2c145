from tests.vendors.stand_ins.on_host import move_to_host

move_to_host("camb", "MLUGraph")
