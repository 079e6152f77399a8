"""The fused ops: functions of plain torch calls that move or keep fewer bytes than the ops they replace."""
